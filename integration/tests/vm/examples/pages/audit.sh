# shellcheck shell=bash
head -c 1M /dev/zero >ram.img
example 2 >clean.log
for _ in $(seq 1024); do printf '\x00\x11\x22\x33\x44\x55\x66\x77\x88\x99\xaa\xbb\xcc\xdd\xee\xff'; done >>ram.img
example 2 >found.log
grep -w 0 clean.log
grep -w 4 found.log
