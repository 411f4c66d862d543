#!/usr/bin/env bash
# A pretraining job that saves and requeues itself when its time is up or it is preempted.
#
#   sbatch --nodes 16 scripts/slurm.sbatch --config pretrain/tinyllama --data.path /data/corpus --out_dir /shared/run
#
# out_dir must be on storage that all nodes share. Run `optimist prepare` with the same arguments first.
# Add your --partition and --account, and submit it from a shell in which `optimist` runs.
#SBATCH --job-name=optimist
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for one step and one save.
#SBATCH --signal=USR1@600

# A job may start from a checkpoint that you name. Once requeued, it resumes from its own.
requeued=()
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] || [[ " $* " != *" --resume"[\ =]* ]]; then
    requeued=(--resume auto --fresh_optimizer false)
fi

# Every rank exits 75 after a save, so none is killed for another's status; --wait ends the rest if one crashes.
srun --kill-on-bad-exit=0 --wait=300 optimist pretrain "$@" \
    "${requeued[@]}" --devices "$SLURM_NTASKS_PER_NODE" --num_nodes "$SLURM_JOB_NUM_NODES"
status=$?
if [ "$status" -eq 75 ]; then  # stopped and saved
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
