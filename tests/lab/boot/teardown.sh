#!/usr/bin/env bash
# teardown.sh FOLDER        removes a network, unless it is kept
# teardown.sh FOLDER HOST   removes one host's processes, namespace and cgroups, but not its disk
#
# This is a script so that it can run after the network's owner has died.
set -u
shopt -s nullglob
folder=${1:?}
prefix=tombolo-${folder##*/}

# retry COMMAND...: killed processes need a moment to let go of what they hold.
retry() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "lab: gave up on: $*" >&2 && exit 1; }
        sleep 0.02
    done
}

# A node's PID 1 is among these processes, and takes its pods and mounts with it.
empty_namespaces() {
    local namespace pids=()
    for namespace; do mapfile -t -O "${#pids[@]}" pids < <(ip netns pids "${namespace##*/}" 2>/dev/null); done
    ((${#pids[@]} > 0)) || return 0
    kill -KILL "${pids[@]}" 2>/dev/null
    return 1
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete 2>/dev/null; }

if (($# == 2)); then
    namespaces=("/run/netns/$prefix-$2") machines=("$folder/machines/$2")
else
    [[ -e $folder/kept ]] && exit
    namespaces=("/run/netns/$prefix-"*) machines=("$folder"/machines/*)
fi

for machine in "${machines[@]}"; do rm -f "$machine/pid"; done
retry empty_namespaces "${namespaces[@]}"
for machine in "${machines[@]}"; do
    [[ -f $machine/cgroups ]] || continue
    while read -r cgroup; do retry remove_cgroup "$cgroup"; done <"$machine/cgroups"
    rm "$machine/cgroups"
done
for namespace in "${namespaces[@]}"; do
    [[ ! -e $namespace ]] || ip netns delete "${namespace##*/}" || exit
done
(($# == 2)) || retry rm -rf --one-file-system "$folder"
