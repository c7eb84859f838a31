#!/bin/sh
# Makes the disk of a Debian host as its users have one, with systemd, sshd, sudo, podman and DKMS.
# Usage, as root: debian.sh FOLDER KERNEL_RELEASE
#
# The lab has no network, so the host's apt gets its packages from /srv/mirror on that disk. What is
# in /srv/update stands for an update that Debian will publish.
set -eu
cd "$1"
release=$2
# shellcheck source=/dev/null
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
debootstrap --variant=minbase "$suite" root

inside() {
    chroot root env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"
}
mkdir -p root/etc/initramfs-tools/conf.d root/srv/mirror root/srv/update
# An emulated CPU takes minutes over each initramfs and each list of modules, unless they are small.
printf 'MODULES=list\nCOMPRESS=gzip\n' >root/etc/initramfs-tools/conf.d/lab
for part in sound drivers/gpu drivers/media drivers/staging drivers/infiniband drivers/scsi drivers/usb \
    drivers/iio drivers/hid drivers/input drivers/hwmon drivers/comedi drivers/net/ethernet drivers/net/wireless; do
    echo "path-exclude=*/lib/modules/*/kernel/$part/*"
done >root/etc/dpkg/dpkg.cfg.d/lab
printf '#!/bin/sh\nexit 101\n' >root/usr/sbin/policy-rc.d
chmod +x root/usr/sbin/policy-rc.d
echo "deb http://deb.debian.org/debian-security $suite-security main" >>root/etc/apt/sources.list
inside apt-get update -qq
inside apt-get install -qq --no-install-recommends initramfs-tools
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >>root/etc/initramfs-tools/modules
inside apt-get install -qq --no-install-recommends "linux-image-$release" "linux-headers-$release" dkms \
    systemd-sysv udev dbus libpam-systemd openssh-server sudo iproute2 procps curl openssl apt-utils \
    podman crun netavark aardvark-dns iptables

kernels() {
    inside apt-cache pkgnames linux-image-6 | grep -E "^linux-image-$1.*-cloud-amd64\$" | sort --version-sort
}
download() {
    folder=$1
    shift
    inside env -C "$folder" apt-get -qq -o APT::Sandbox::User=root download "$@"
}
download /srv/update "$(kernels '6\.12\.' | tail -n 1)"
second=$(kernels '6\.1\.0' | tail -n 1)
echo "${second#linux-image-}" >second-kernel
inside apt-get install -qq --no-install-recommends --download-only -o Dir::Cache::archives=/srv/mirror \
    "$second" "linux-headers-${second#linux-image-}"
libraries=$(inside apt-cache depends --recurse --important e2fsprogs | grep -E '^(lib|zlib)' | sort -u)
# shellcheck disable=SC2086 # a list of names
download /srv/mirror "$(kernels '6\.12\.' | tail -n 2 | head -n 1)" busybox-static e2fsprogs $libraries
inside sh -c 'cd /srv/mirror && apt-ftparchive packages . >Packages'
echo 'deb [trusted=yes] file:/srv/mirror ./' >root/etc/apt/sources.list
inside apt-get clean
inside apt-get update -qq
rm root/usr/sbin/policy-rc.d

echo host >root/etc/hostname
echo '127.0.0.1 localhost host' >root/etc/hosts
echo '/dev/vda / ext4 defaults 0 1' >root/etc/fstab
printf '[Match]\nName=eth0\n[Network]\nDHCP=ipv4\n' >root/etc/systemd/network/eth0.network
inside systemctl enable systemd-networkd
inside systemctl mask apt-daily.timer apt-daily-upgrade.timer
inside useradd --create-home --shell /bin/bash alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' >root/etc/sudoers.d/alice
ssh-keygen -q -t ed25519 -N '' -f key
inside install -d -o alice /home/alice/.ssh
cp key.pub root/home/alice/.ssh/authorized_keys

cp root/boot/vmlinuz-* bzImage
cp root/boot/initrd.img-* initrd
mke2fs -q -t ext4 -d root root.ext4 6G
rm -r --one-file-system root
