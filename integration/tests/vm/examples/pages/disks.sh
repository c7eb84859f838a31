# shellcheck shell=bash
seq 1000 >root.ext4
truncate -s 1M root.ext4
export DM_DISABLE_UDEV=1
example 1
end_all
example 2
cmp /dev/mapper/root root.ext4
cryptsetup close root
