#!/bin/sh
# Fills the current folder with every kind of file. The test adds the extended attributes.
set -eu
mkdir -p folder/deep empty-folder
echo text >file
: >empty
seq 30000 >long
truncate -s 3M sparse
ln long folder/same-as-long
ln -s file link
ln -s /absent dangling
ln -s /etc/passwd absolute
mkfifo fifo
mknod character c 1 3
mknod block b 7 300
for name in 'a space' 'é' "$(printf 'new\nline')" '-dash' "$(printf '%0255d' 0)"; do
    echo "$name" >"./$name"
done
for name in setuid setgid private shared owned; do
    echo "$name" >$name
done
chown 1234:70000 owned
chown -h 33:33 link
chmod 4755 setuid
chmod 2755 setgid
chmod 600 private shared
chmod 1777 empty-folder
chmod 2750 folder/deep
cp "$1" capable
find . -exec touch -h -d 2001-02-03 {} +
