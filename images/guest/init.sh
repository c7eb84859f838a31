#!/bin/sh
# The demo guest's first process. Words such as guest_address=10.0.0.2/24 on the kernel's command
# line arrive as variables.
export PATH=/bin:/usr/sbin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# On a disk, the initrd has done this.
# shellcheck source=images/guest/modules.sh
[ -e /modules/load ] && . /modules/load

hostname demo
ip link set lo up
if [ -e /sys/class/net/eth0 ]; then
    ip address add "${guest_address:=172.16.0.2/24}" dev eth0
    ip link set eth0 up
    [ "$guest_address" = 172.16.0.2/24 ] && ip route add default via 172.16.0.1
fi
nginx && echo "nginx serves http://${guest_address:-127.0.0.1}" | sed 's|/[0-9]*$||'
echo "The demo guest is ready. Type poweroff to end it."
exec /bin/init
