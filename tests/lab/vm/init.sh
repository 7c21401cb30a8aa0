#!/bin/busybox sh
# The lab's init. Its root is the host's, read-only under a tmpfs, so the host's programs run in it.
set -e
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done
mkdir /host /changes /lab
mount -t virtiofs -o ro host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /lab
cd /lab
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts -o ptmxmode=0666,gid=5 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t tmpfs tmpfs run
ln -s /proc/self/fd dev/fd
cp /command run/command
exec switch_root /lab /bin/bash /run/command
