#!/bin/sh
# Makes a Debian guest in a new folder: bzImage, initrd and root.ext4. Run it as root.
#
#     debian-disk.sh FOLDER [SUITE [SIZE [MIRROR]]]
#
# Its console logs in as root with no password, and its network is set up by DHCP.
set -eu
out=${1:?usage: debian-disk.sh FOLDER [SUITE [SIZE [MIRROR]]]}
suite=${2:-bookworm}
size=${3:-2G}
mkdir "$out"
root=$out/root

debootstrap --variant=minbase --include=linux-image-cloud-amd64,systemd-sysv,udev,dbus,iproute2 \
    "$suite" "$root" ${4:+"$4"}

echo debian >"$root/etc/hostname"
echo '/dev/vda / ext4 defaults 0 1' >"$root/etc/fstab"
# Each VM makes its own at its first boot.
: >"$root/etc/machine-id"
cat >"$root/etc/systemd/network/dhcp.network" <<END
[Match]
Type=ether

[Network]
DHCP=ipv4
END
chroot "$root" systemctl enable systemd-networkd
mkdir "$root/etc/systemd/system/serial-getty@ttyS0.service.d"
cat >"$root/etc/systemd/system/serial-getty@ttyS0.service.d/autologin.conf" <<'END'
[Service]
ExecStart=
ExecStart=-/sbin/agetty --autologin root --keep-baud 115200 - $TERM
END
chroot "$root" apt-get clean

cp "$root"/boot/vmlinuz-* "$out/bzImage"
cp "$root"/boot/initrd.img-* "$out/initrd"
mke2fs -q -t ext4 -L root -d "$root" "$out/root.ext4" "$size"
rm -r --one-file-system "$root"
