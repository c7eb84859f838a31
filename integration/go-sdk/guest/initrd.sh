#!/bin/sh
# Loads the drivers, and goes on from the disk that the VMM has named in root=.
set -e
export PATH=/bin
mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do
    insmod "$module"
done
ip address add 172.16.0.2/24 dev eth0
ip link set eth0 up
mount -t ext4 -o ro "$(sed 's/.* root=\([^ ]*\).*/\1/' /proc/cmdline)" /mnt
exec switch_root /mnt /init
