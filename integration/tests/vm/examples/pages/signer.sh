# shellcheck shell=bash
mkdir upper work
mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/upper,workdir=$PWD/work" overlay /etc
mount -t tmpfs tmpfs /usr/local
mkdir /usr/local/lib
echo 'pass word' >passphrase
openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out server.pem
example 1
example 2 >listed.log
grep ssh-ed25519 listed.log
grep 'label: *web' listed.log

nginx() { :; }
example 3 '1,4p'
openssl x509 -req -in web.csr -signkey server.pem -force_pubkey <(openssl req -in web.csr -pubkey -noout) -out fullchain.pem
example 3 '5,8p'
[ "$(cryptvmm signer list --json --api-sock /run/signer.api | grep -o '"label"' | wc -l)" = 2 ]
