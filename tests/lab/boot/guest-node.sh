#!/bin/sh
# guest-node.sh TOOLS PKI: makes a guest a node, with cgroup v2 and the kubelet's usual cgroups.
set -e
export PATH="$1/bin:$PATH"
xargs modprobe -a </etc/node-modules
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for folder in /dev/shm /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /
for name in iptables iptables-save iptables-restore; do ln -s xtables-nft-multi /usr/sbin/$name; done
sh -e /etc/lab/pod-network.sh

containerd >/var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
for image in /images/*; do ctr -n k8s.io images import "$image"; done
cd "$2"
kubelet --config=/etc/lab/kubelet.json --kubeconfig="$(hostname).conf" --housekeeping-interval=1m >/var/log/kubelet.log 2>&1 &
kube-proxy --config=/etc/lab/kube-proxy.json >/var/log/kube-proxy.log 2>&1 &
