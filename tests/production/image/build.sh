#!/usr/bin/env bash
# build.sh DIRECTORY makes the guests' Debian 13 there: its files in `root`, and a `disk` of them.
set -euo pipefail
here=$(dirname "$0") state=$1
root=$state/root
PATH=$PATH:/usr/sbin
packages=(
    linux-image-amd64 kmod iproute2 procps python3-pip
    slurmctld slurmd slurm-client munge
    rdma-core ibverbs-providers ibverbs-utils perftest ucx-utils openmpi-bin python3-mpi4py
    docker.io docker-cli podman crun uidmap passt busybox-static
)

# put PATH [MODE] writes standard input into the image.
put() { install -D -m "${2:-644}" /dev/stdin "$root$1"; }
# Without this machine's /sys and /dev, the packages' scripts cannot touch it.
inside() { unshare --mount --pid --fork --root="$root" --mount-proc env LC_ALL=C "$@"; }

if [[ ! -e $state/has-packages || $(cat "$state/has-packages") != "${packages[*]}" ]]; then
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    rm -rf --one-file-system "$root" "$state/disk"
    mkdir -p "$root"
    unshare --mount debootstrap --variant=minbase trixie "$root" ${mirror:+"$mirror"} >/dev/null
    printf '#!/bin/sh\nexit 101\n' | put /usr/sbin/policy-rc.d 755 # No service may start here.
    echo MODULES=list | put /etc/initramfs-tools/conf.d/guest
    printf '%s\n' virtio_pci virtio_blk ext4 | put /usr/share/initramfs-tools/modules.d/guest
    inside DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io "${packages[@]}" >"$state/apt.log" 2>&1 ||
        { tail "$state/apt.log" >&2 && exit 1; }
    inside apt-get clean
    inside useradd --uid 1000 --create-home --shell /bin/bash --groups docker ada
    echo "${packages[*]}" >"$state/has-packages"
fi
[[ ! -e $state/disk || -n $(find "$here" -type f -newer "$state/disk") ]] || exit 0

install -m 644 "$here"/*.conf "$root/etc/slurm"
put /init.sh 755 <"$here/init.sh"
printf '127.0.0.1 localhost\n10.77.0.1 gpu1\n10.77.0.2 gpu2\n' | put /etc/hosts

# A container's files: BusyBox alone, or with `--mount /usr:ro` all that the guest has.
mini=$root/srv/mini
rm -rf "$mini"
mkdir -p "$mini"/{usr/bin,etc,root,var,run,tmp}
chmod 1777 "$mini/tmp"
echo "the image's" >"$mini/tmp/own"
cp -a "$root"/{bin,lib,lib64,sbin} "$mini"
cp -a "$root"/etc/{passwd,group,alternatives,ld.so.cache,libibverbs.d,openmpi} "$mini/etc"
cp "$root/usr/bin/busybox" "$mini/usr/bin"
chroot "$mini" /usr/bin/busybox --install -s /usr/bin

mke2fs -q -F -t ext4 -d "$root" "$state/disk.new" 8G >/dev/null
mv "$state/disk.new" "$state/disk"
