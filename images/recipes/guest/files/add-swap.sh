#!/bin/bash
# Adds swap of a quarter of the memory, which is kept in the memory, compressed.
set -eu
modprobe zram
read -r _ kibibytes _ </proc/meminfo
echo "$((kibibytes / 4))K" >/sys/block/zram0/disksize
mkswap --quiet /dev/zram0
swapon --discard=pages /dev/zram0
