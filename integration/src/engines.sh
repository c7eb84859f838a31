#!/bin/sh
# Makes the lab a host with podman, containerd and Docker. Arguments: the engines' folder, and the binary.
set -eu
mkdir /run/layers
mount -t tmpfs tmpfs /run/layers
for name in usr etc var; do
    mkdir "/run/layers/$name" "/run/layers/$name.work"
    lower=/$name
    [ ! -d "$1/$name" ] || lower=$lower:$1/$name
    mount -t overlay -o "lowerdir=$lower,upperdir=/run/layers/$name,workdir=/run/layers/$name.work" overlay "/$name"
done
for folder in /var/lib/containers /var/lib/containerd /var/lib/docker /var/lib/cryptvmm /var/tmp; do
    mkdir -p "$folder"
    mount -t tmpfs tmpfs "$folder"
done
mount -t cgroup2 cgroup2 /sys/fs/cgroup

# The outer machine may be set up, and its keyring is not here.
rm -f /etc/cryptvmm/identity.age /etc/cryptvmm/recipients.json
mkdir -p /etc/containers/containers.conf.d /etc/cryptvmm /var/lib/cryptvmm/volumes
cat >/etc/containers/containers.conf <<END
[containers]
default_ulimits = []
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
[network]
network_backend = "netavark"
END
echo 'nameserver 127.0.0.1' >/etc/resolv.conf.lab
mv /etc/resolv.conf.lab /etc/resolv.conf
ln -sf "$2" /usr/bin/cryptvmm
ln -sf "$2" /usr/bin/cryptvmm-oci
ln -sf "$2" /usr/bin/containerd-shim-cryptvmm-v2
