#!/usr/bin/env bash
# init.sh MACHINE_FOLDER [CGROUP_V1_HIERARCHY...]: PID 1 of a node or control plane.
set -euo pipefail
machine=$1
shift

# Leaves the network sysctls, which belong to the namespace, as the only ones that can be written.
mount_kernel_files() {
    local path
    mount -t proc proc /proc
    for path in /proc/sys/*; do
        [[ $path == */net ]] || mount --bind -o ro "$path" "$path"
    done
    umount -n --lazy /sys
    mount -t sysfs sysfs /sys
    mount -o remount,bind,ro /sys
}

# The cgroup namespace shows only this machine's part of each hierarchy.
mount_cgroups() {
    local hierarchy
    if (($# == 0)); then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        return
    fi
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for hierarchy; do mount --mkdir -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/$hierarchy"; done
}

mount_disk() {
    mount -t overlay overlay -o "lowerdir=/etc,upperdir=$machine/etc,workdir=$machine/etc.work" /etc
    mount --bind "$machine/lib" /var/lib
    mount --bind "$machine/log" /var/log
    [[ /var/run -ef /run ]] || mount --bind /run /var/run
    touch /run/xtables.lock
}

# supervise NAME: keeps the service running while it is not held.
supervise() {
    while :; do
        while [[ -e $machine/held/$1 ]]; do sleep 0.1; done
        # On a real node too, the pods weigh more than its own daemons.
        nice -n 10 bash "$machine/services/$1" &
        echo $! >"/run/$1.pid"
        wait $! || echo "lab: $1 ended with status $?"
        rm "/run/$1.pid"
        [[ -e $machine/held/$1 ]] || sleep 1
    done &>>"/var/log/$1.log"
}

# /proc is still the outer one, so this is the id that others know this process by.
read -r outer_pid _ </proc/self/stat
umount -n --lazy /run/netns
mount -n -t tmpfs -o mode=755 tmpfs /run
mount_kernel_files
mount_cgroups "$@"
mount_disk
# The kubelet needs shared mounts. These are new peer groups, so nothing spreads outward.
mount --make-rshared /
hostname "${machine##*/}"

for service in "$machine"/services/*; do supervise "${service##*/}" & done
echo "$outer_pid" >"$machine/pid.new"
mv "$machine/pid.new" "$machine/pid"
wait
