#!/bin/sh
# The first process of the demo guest on a disk: Debian's virtio drivers are modules, so its kernel
# cannot mount root= by itself.
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# shellcheck source=lab/guest/modules.sh
. /modules/load

mode=ro
read -r words </proc/cmdline
for word in $words; do
    case $word in
    root=*) root=${word#root=} ;;
    ro | rw) mode=$word ;;
    --) break ;;
    esac
done
mount -t ext4 -o "$mode" "${root:?the command line has no root=}" /mnt || exit
# So that the disk can be read-only.
for folder in run tmp var/lib/nginx var/log/nginx; do
    mount -t tmpfs tmpfs "/mnt/$folder"
done
umount /proc /sys /dev
exec switch_root /mnt /init
