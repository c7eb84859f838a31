# shellcheck shell=bash
truncate -s 1M root.img
example 2
# The tiny guest has no keyboard, so it would not shut down.
example 3 '1,2p'
[ "$(field pages)" = 2048 ]

age-keygen -o key.txt
mkdir /run/cryptvmm
for name in web db; do
    cryptvmm run --kernel bzImage --lock-to "$(age-keygen -y key.txt)" --api-sock /run/cryptvmm/$name.sock
    ln -s /run/cryptvmm/$name.sock .
done
example 4 '1p'
[ "$(field locked web.sock) $(field locked db.sock)" = 'true true' ]
example 4 '2p'
[ "$(field locked web.sock) $(field locked db.sock)" = 'false false' ]
