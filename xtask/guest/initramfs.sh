#!/busybox sh
# shellcheck shell=sh
# Mounts the guest's root and the host's shares, then hands over to init.sh.
set -e
for module in /*.ko; do /busybox insmod "$module"; done
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /root
/busybox mkdir -p /root/share /root/usr/lib/modules
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 share /root/share
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose modules /root/usr/lib/modules
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root /bin/sh /share/init.sh
