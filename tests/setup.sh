# What tests/run installs. Everything but the system's packages stays inside the checkout.
# shellcheck shell=bash

fail() {
    echo "tests/run: $*" >&2
    exit 1
}

install_system_packages() {
    ((EUID == 0)) || fail "the cluster needs root, for packages and network namespaces"
    if [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]]; then
        apt-get update -qq
        # The tests start their own daemons, so the packages must not start any on this machine.
        local policy=/usr/sbin/policy-rc.d
        (
            if [[ ! -e $policy ]]; then
                trap 'rm "$policy"' EXIT
                printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy
            fi
            DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-upgrade --no-install-recommends "$@"
        )
    fi
}

# from_conda_forge NAME PROGRAM PACKAGE...
from_conda_forge() {
    local prefix=$PWD/.test-envs/$1 program=$2 conda
    shift 2
    [[ ! -x $prefix/bin/$program ]] || return 0
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "micromamba, mamba or conda is needed to install $*"
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# make_venv PYTHON DIRECTORY PIP_ARGUMENT...
make_venv() {
    local python=$1 venv=$2
    shift 2
    [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
    local pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    "${pip[@]}" 'pip>=21.3' # The first to install a pyproject.toml in place.
    "${pip[@]}" --editable . --requirement tests/requirements.txt "$@"
}

# Prints "MINOR PATH" for each Python from 3.9 on, oldest first.
installed_pythons() {
    local python
    for python in $(compgen -c python3. | grep -Ex 'python3\.[0-9]+' | sort -u) \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python .test-envs/python/bin/python; do
        "$python" -c 'import sys, ensurepip
if sys.version_info >= (3, 9): print(sys.version_info[1], sys.executable)' 2>/dev/null || true
    done | sort -s -n -k1,1 -u
}

# in_debian_13 PACKAGE,... COMMAND...
# Runs the command in a Debian 13 with those packages, which sees this checkout at the same path.
in_debian_13() {
    local root=$PWD/.test-envs/debian13 packages=$1 mirror
    shift
    install_system_packages debootstrap debian-archive-keyring
    if [[ ! -e $root/complete ]]; then
        # shellcheck disable=SC2016 # apt expands it.
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        rm -rf "$root"
        debootstrap --variant=minbase --include="$packages" trixie "$root" ${mirror:+"$mirror"} >/dev/null
        touch "$root/etc/hosts" "$root/complete"
    fi
    # shellcheck disable=SC2016 # The inner shell expands them.
    unshare --mount sh -ec 'root=$1; shift
        mount --bind "$root" "$root"
        for directory in /proc /sys /dev; do mount --rbind $directory "$root$directory"; done
        mkdir -p "$root$PWD" && mount --bind "$PWD" "$root$PWD"
        exec chroot "$root" env --chdir="$PWD" PATH=/usr/bin:/usr/sbin "$@"' sh "$root" "$@"
}
