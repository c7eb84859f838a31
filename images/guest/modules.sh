#!/bin/sh
# Loads the modules, in order. Those of a vsock, entropy, balloon or file system device only if there is one.
has_device() {
    for file in /sys/bus/virtio/devices/*/device; do
        [ -e "$file" ] && read -r id <"$file" && [ "$id" = "$1" ] && return
    done
    return 1
}

for module in /modules/*.ko; do
    case $module in
    *rng*) has_device 0x0004 ;;
    *balloon*) has_device 0x0005 ;;
    *fuse* | *virtiofs*) has_device 0x001a ;;
    *vsock*) has_device 0x0013 ;;
    esac && insmod "$module"
done
