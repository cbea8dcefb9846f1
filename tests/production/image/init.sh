#!/bin/bash -e
# A guest's first process. Under emulation, systemd would not come up in time.
# shellcheck disable=SC2154 # The kernel's command line sets $node and $shared.
export PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/root
trap 'echo b >/proc/sysrq-trigger' EXIT

mount_at() { mkdir -p "$3" && mount -t "$1" "$2" "$3" -o "${4:-rw}"; }

hostname "gpu$node"
ulimit -l unlimited -n 65536
ln -sf /proc/self/fd /dev/
ln -sf fd/0 /dev/stdin && ln -sf fd/1 /dev/stdout && ln -sf fd/2 /dev/stderr
modprobe -a virtio_net 9pnet_virtio 9p rdma_rxe rdma_ucm cpuid fuse
mount_at tmpfs tmpfs /dev/shm
mount_at mqueue mqueue /dev/mqueue
mount_at devpts devpts /dev/pts ptmxmode=666
mount_at cgroup2 cgroup2 /sys/fs/cgroup
mount_at 9p shared "$shared" msize=512000
mount --make-rshared /

ip link set lo up
for n in 0 1; do
    ip address add "10.77.$n.$node/24" dev "eth$n"
    ip link set "eth$n" up
    rdma link add "rxe$n" type rxe netdev "eth$n"
done
chmod 666 /dev/infiniband/* /dev/fuse # As udev would.
# The cpuid driver has a minor for each CPU, and opens for anyone unless a control group forbids it.
for n in 0 1 2 3; do mknod -m 666 "/dev/nvidia$n" c 203 "$n"; done

mkdir /sys/fs/cgroup/system.slice /run/munge
echo +cpuset +cpu +memory +pids | tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control
munged --force
((node != 1)) || slurmctld
slurmd

# Each line on the second serial port names a script to run.
exec 3</dev/ttyS1
stty -echo <&3
touch "$shared/gpu$node.up"
while read -r script <&3; do
    {
        bash "$script" </dev/null >"$script.out" 2>"$script.err" 3<&- && status=0 || status=$?
        echo "$status" >"$script.status"
    } &
done
