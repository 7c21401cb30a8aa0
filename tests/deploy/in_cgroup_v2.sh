#!/bin/bash
# `in_cgroup_v2.sh AENV CRIU_FOLDER` makes a container's namespaces and cgroup in the two ways that
# engines do, and has aenv save and restore a sandbox in each.
set -euxo pipefail
aenv=$1 criu=$2 top=/sys/fs/cgroup
claim=$(dirname "$0")/../../deploy/docker/claim-cgroup
scratch=$(mktemp -d /var/tmp/aenv-cgroup.XXXXXX)
own=$top/${scratch##*/}
trap 'find "$own" -depth -type d -delete; rm -rf "$scratch"' EXIT
mkdir "$own"
for group in $top "$own"; do
    echo +cpu +cpuset +memory +pids >"$group/cgroup.subtree_control"
done

# Runs a command as PID 1 in the cgroup $1. Docker gives it a cgroup namespace, and Kubernetes none.
contain() (
    local group=$own/$1 inside=: options=(--net)
    if [[ $1 == docker* ]]; then
        options+=(--cgroup) inside="umount $top; mount -t cgroup2 cgroup2 $top"
    fi
    export AENV_CONFIG_PATH=/dev/null AENV_BACKENDS__VMM=container
    export AENV_HOME_PATH=$scratch/$1/home AENV_CACHE_PATH=$scratch/$1/cache
    shift
    mkdir -p "$group" "$AENV_CACHE_PATH/criu"
    cp "$criu"/criu-* "$AENV_CACHE_PATH/criu"
    echo 1 >"$group/memory.oom.group"
    # The last shell stays, as tini does, to reap.
    exec unshare --mount --pid --fork --mount-proc sh -ec 'echo 0 >"$0/cgroup.procs"; exec "$@"' "$group" \
        unshare "${options[@]}" bash -c "set -e; ip link set lo up; $inside"'; "$@"; exit' bash "$@"
)

for engine in docker kubernetes; do
    contain $engine "$claim" "$aenv" doctor >"$scratch/findings" || true # it has no route out
    cat "$scratch/findings"
    tr -s ' \n' ' ' <"$scratch/findings" | grep -q 'saves and restores a sandbox'
    # Sandboxes' groups were made under the container's.
    [[ $(<"$own/$engine/cgroup.subtree_control") == *memory* ]]
done
[[ $(<"$own/kubernetes/memory.oom.group") == 0 ]]
