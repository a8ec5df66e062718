#!/bin/bash
# sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 slurm/job.sbatch --config_file zero3 run RECIPE --key=value
# sbatch --array=0-7 --gpus-per-node=1 --time=1:00:00 slurm/job.sbatch sample RECIPE --round sft
#
# Runs one honesty-train command on every GPU of the job. Told of preemption or of the time limit, it saves and
# requeues itself. Submit it with the Python environment active, from a folder that all nodes can write to.
#SBATCH --job-name=honesty-train
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

python=(python)
srun_options=()
shared_folder=$PWD

# From here on the script is the same on every site, and in every job of `honesty-train submit`.
set -u
state=$(mktemp -d "$shared_folder/.job-$SLURM_JOB_ID-XXXXXX") || exit
trap 'rm -rf "$state"' EXIT
# Launchers kill their ranks soon after a signal, so the ranks are told through a file.
export HONESTY_TRAIN_STOP_FILE=$state/stop
trap 'touch "$HONESTY_TRAIN_STOP_FILE"' USR1 TERM

# A node's name need not be in DNS.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
  ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} ${srun_options[@]+"${srun_options[@]}"} \
  "${python[@]}" -m honesty_train.cluster.node --address "${address:-$first_node}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trap ends `wait` early
wait "$step"
status=$?
[[ -e $state/failed ]] && exit "$(<"$state/failed")"
[[ $status == 0 || ! -e $HONESTY_TRAIN_STOP_FILE ]] && exit "$status"

job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
if ((${SLURM_RESTART_COUNT:-0} >= 100)); then
  echo "Stopped for the 100th time, and not requeued. Is the time limit too short? Submit again to resume." >&2
elif [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then  # not cancelled, nor requeued by SLURM
  echo "Stopped before the end. Requeueing job $job." >&2
  scontrol requeue "$job"
fi
exit 75
