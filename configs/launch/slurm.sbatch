#!/bin/bash
# A SLURM job that saves before its time is up and requeues itself: sbatch slurm.sbatch CONFIG [--key value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# The config must name a run_dir that every node can read. srun starts the processes itself, so that the signal
# reaches them with no launcher in between. Each then finishes its step, saves, and exits with 128 + the signal.

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# From Slurm 22.05 on, srun may not inherit --cpus-per-task.
srun --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec python -m accel_train train "$@"
' train "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
