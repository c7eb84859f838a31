# shellcheck shell=bash
truncate -s 1M root.img
example 1
# The tiny guest has no keyboard, so it would not shut down.
example 2 '1,2p'
[ "$(field pages)" = 2048 ]

# A release's manual showed these.
age-keygen -o key.txt
mkdir /run/cryptvmm
for name in web db; do
    cryptvmm run --kernel bzImage --lock-to "$(age-keygen -y key.txt)" --api-sock /run/cryptvmm/$name.sock
    ln -s /run/cryptvmm/$name.sock .
done
cryptvmm ctl --api-sock /run/cryptvmm lock
[ "$(field locked web.sock) $(field locked db.sock)" = 'true true' ]
cryptvmm ctl unlock --identity key.txt --api-sock web.sock db.sock
[ "$(field locked web.sock) $(field locked db.sock)" = 'false false' ]
