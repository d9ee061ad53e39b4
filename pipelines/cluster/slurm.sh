#!/usr/bin/env bash
# Submit from the workspace, with rotdet's environment active: sbatch slurm.sh [COMMAND...]
# Run `rotdet download` first if the nodes have no internet, and set run.workers to the number of GPUs.
#SBATCH --job-name=rotdet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail
[ $# -gt 0 ] || set -- dvc repro

# Through the environment, which other users cannot read, unlike a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address="${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))"

start_node() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --overlap --nodelist="$1" \
        rotdet cluster node "${@:2}" &
}
start_node "${nodes[0]}" --head --port="${address#*:}" --dashboard-port=0
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$address"
done
export RAY_ADDRESS=$address
trap 'jobs -p | xargs --no-run-if-empty kill' EXIT
timeout 300 bash -c "until [ \"\$(python -c 'import ray; ray.init(); print(len(ray.nodes()))' 2>/dev/null)\" = ${#nodes[@]} ]; do sleep 2; done"

# A separate process group, so that the SIGTERM before the time limit reaches the stage, which saves a checkpoint.
setsid "$@" &
command=$!
trap 'kill -TERM -- "-$command"; while kill -0 -- "-$command" 2>/dev/null; do sleep 1; done' TERM
wait "$command"
