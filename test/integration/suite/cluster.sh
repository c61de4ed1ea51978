#!/bin/bash
# Start a real two-node Slurm cluster, and run a command: cluster.sh STATE_DIRECTORY COMMAND...
# Requires root, and the private network namespace of scripts/offline. $SCHEDULER overrides SchedulerParameters.
# If $FAKE_GPUS is set, each node has four cores and two GPUs, and jobs can share it.
set -eu
state=$1
shift
export SLURM_CONF=$state/slurm.conf PATH=$PATH:/usr/sbin
mkdir -p "$state"/{controller,left,right}

# Slurm's resolver requires a non-loopback address. This one exists only in the network namespace.
ip link add veth0 type veth peer name veth1
ip address add 192.0.2.1/32 dev veth0
ip link set veth0 up

{
    echo ClusterName=ebtf SlurmUser=root "SlurmctldHost=$(hostname -s)(127.0.0.1)" "AuthInfo=socket=$state/munge" \
        "StateSaveLocation=$state/controller" "SlurmdSpoolDir=$state/%n" "SlurmctldPidFile=$state/controller.pid" \
        "SlurmdPidFile=$state/%n.pid" ProctrackType=proctrack/linuxproc MailProg=/bin/true KillWait=5 \
        SlurmdParameters=config_overrides "SchedulerParameters=${SCHEDULER:-batch_sched_delay=0,sched_interval=1}" |
        tr ' ' '\n'
    resources=CPUs=1
    if [ -n "${FAKE_GPUS:-}" ]; then
        resources="CPUs=4 Gres=gpu:a100:2"
        printf '%s\n' GresTypes=gpu SelectType=select/cons_tres SelectTypeParameters=CR_Core
        printf 'Name=gpu Type=a100 File=%s\n' /dev/null /dev/zero >"$state/gres.conf"
    fi
    echo "NodeName=left NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=7101 $resources"
    echo "NodeName=right NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=7102 $resources"
    echo "PartitionName=all Nodes=ALL Default=YES MaxTime=60"
} >"$SLURM_CONF"

trap 'scancel --partition=all; kill $(jobs -p); wait' EXIT
mungekey --create --keyfile="$state/key"
munged --foreground --force --socket="$state/munge" --key-file="$state/key" --pid-file="$state/munge.pid" \
    --seed-file="$state/seed" &>"$state/munge.log" &
timeout 20 sh -c 'until [ -S "$0" ]; do sleep 0.1; done' "$state/munge"
slurmctld -D &>"$state/controller.log" &
slurmd -D -N left &>"$state/left.log" &
slurmd -D -N right &>"$state/right.log" &
timeout 60 sh -c 'until [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 2 ]; do sleep 0.2; done'
"$@"
