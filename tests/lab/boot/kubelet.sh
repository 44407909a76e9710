#!/usr/bin/env bash
# kubelet.sh ARGUMENT...: runs the kubelet, in a mount namespace from which only volumes spread to the node.
set -euo pipefail
mount --make-rprivate /sys
mount --make-rprivate /proc

# The kubelet insists on a memory cgroup. It may look at the one that the lab was started in.
if [[ ! -e /sys/fs/cgroup/cgroup.controllers ]]; then
    mount --mkdir -t cgroup -o memory cgroup /sys/fs/cgroup/memory
    mount -o remount,bind,ro /sys/fs/cgroup/memory
fi

# It also insists on these values of machine-wide sysctls, and is shown plain files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    mkdir -p "/run/sysctl/${name%/*}"
    echo "${setting#*=}" >"/run/sysctl/$name"
    mount --bind "/run/sysctl/$name" "/proc/sys/$name"
done

exec kubelet "$@"
