#!/bin/sh
# The lab's first process: makes the outer file system its root.
set -e
export PATH=/bin
mount -t proc proc /proc
for module in /modules/*.ko; do
    insmod "$module"
done

# In the Intel lab, the relay gives each stream a FIFO for each direction.
mkdir /ports
mount -t tmpfs tmpfs /ports
if [ -e /relay ]; then
    mknod /dev/null c 1 3
    mknod /ports/mem c 1 1
    for name in control stdin stdout stderr outer folder; do
        mkfifo "/ports/$name.in" "/ports/$name.out"
    done
    (cd /ports && exec /relay) &
fi

share() {
    if [ -e /relay ]; then
        mount -t 9p -o "trans=fd,rfdno=3,wfdno=4,version=9p2000.L,$3" "$1" "$2" \
            3<"/ports/$1.in" 4>"/ports/$1.out"
    else
        mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
    fi
}
mkdir /outer /scratch
share outer /outer ro,cache=loose
mount -t proc proc /outer/proc
mount -t sysfs sysfs /outer/sys
mount -t devtmpfs devtmpfs /outer/dev
mkdir -p /outer/dev/pts /outer/dev/shm
mount -t devpts -o gid=5,mode=620 devpts /outer/dev/pts
mount -t tmpfs tmpfs /outer/dev/shm
mount -t tmpfs -o mode=755 tmpfs /outer/run
ln -s /proc/self/fd /outer/dev/fd
ln -s /proc/self/fd/0 /outer/dev/stdin
ln -s /proc/self/fd/1 /outer/dev/stdout
ln -s /proc/self/fd/2 /outer/dev/stderr
chmod 666 /outer/dev/net/tun
[ ! -e /outer/dev/cryptvmm-key ] || chmod 666 /outer/dev/cryptvmm-key

# The outer /tmp and /var/tmp show through, but what is written there stays in the lab.
mount -t tmpfs tmpfs /scratch
for place in tmp var/tmp; do
    [ -d /outer/$place ] || continue
    mkdir -p /scratch/$place
    mkdir -m 1777 /scratch/$place/upper /scratch/$place/work
    mount -t overlay -o lowerdir=/outer/$place,upperdir=/scratch/$place/upper,workdir=/scratch/$place/work overlay /outer/$place
done

mkdir -p /outer/run/lab/ports
cp -r /bin/busybox /job/* /modules /supervise /outer/run/lab
# The dot protects a newline at the end of the name.
folder=$(cat /job/folder && echo .)
folder=/outer${folder%.}
mkdir -p "$folder"
share folder "$folder" cache=mmap
mount --move /ports /outer/run/lab/ports

ip link set lo up
hostname lab
exec switch_root /outer /run/lab/busybox sh /run/lab/supervise
