#!/bin/sh
# PID 1 of a guest: sets the machine up, then runs the scripts that arrive on a virtio port.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
# runc cannot leave the kernel's first root, so a mount of the same files takes its place.
if [ "$#" = 0 ]; then
    mkdir /new
    mount --bind / /new
    cd /new
    mount --move . /
    exec chroot . /init moved
fi
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
xargs modprobe -a </etc/modules
sh -e /etc/network.sh

until port=$(ls /dev/vport* 2>/dev/null); do sleep 0.1; done
exec 3<>"$port"
set +e
echo ready >&3

# A request is its length on a line, then a script. An answer is "STATUS LENGTH LENGTH", then both outputs.
while read -r length <&3; do
    job=$(mktemp -d)
    head -c "$length" <&3 >"$job/script"
    # Files, unlike pipes, need not be closed by the daemons that the script leaves running.
    sh -e "$job/script" </dev/null >"$job/out" 2>"$job/err" 3>&-
    status=$?
    out=$(stat -c %s "$job/out") err=$(stat -c %s "$job/err")
    { echo "$status $out $err" && head -c "$out" "$job/out" && head -c "$err" "$job/err"; } >&3
    rm -r "$job"
done
