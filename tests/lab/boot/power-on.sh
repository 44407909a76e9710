#!/usr/bin/env bash
# power-on.sh MACHINE_FOLDER CGROUP_NAME: starts init.sh as PID 1 of new namespaces, in cgroups of its own.
set -euo pipefail
machine=$1 cgroup_name=$2

# join MOUNT_POINT PATH: moves this process into a new child of the cgroup that it is in, so limits on that still hold.
join() {
    local parent=$1${2%/} setting
    echo "$parent/$cgroup_name" >>"$machine/cgroups"
    mkdir "$parent/$cgroup_name"
    # A new cpuset of version 1 has no processors.
    if [[ $1 == */cpuset ]]; then
        for setting in cpuset.cpus cpuset.mems; do cat "$parent/$setting" >"$parent/$cgroup_name/$setting"; done
    fi
    echo $$ >"$parent/$cgroup_name/cgroup.procs"
}

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    unified=/sys/fs/cgroup
elif [[ ${TOMBOLO_LAB_CGROUP:-} == v2 ]]; then
    unified=/sys/fs/cgroup/unified
fi

hierarchies=()
mapfile -t memberships </proc/self/cgroup
for membership in "${memberships[@]}"; do
    IFS=: read -r _ controllers path <<<"$membership"
    if [[ ${unified:-} ]]; then
        [[ $controllers ]] || join "$unified" "$path"
    elif [[ $controllers =~ ^(blkio|cpu|cpuacct|cpu,cpuacct|cpuset|devices|freezer|pids)$ ]]; then
        join "/sys/fs/cgroup/$controllers" "$path"
        hierarchies+=("$controllers")
    fi
done

cd /
exec env -i PATH="$PATH" HOME=/run setsid --fork \
    unshare --mount --uts --ipc --cgroup --pid --fork --kill-child \
    bash "${0%/*}/init.sh" "$machine" "${hierarchies[@]}" </dev/null &>>"$machine/log/init.log"
