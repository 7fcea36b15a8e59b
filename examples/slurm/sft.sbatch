#!/usr/bin/env bash
# Two nodes of eight GPUs. The job saves when it is pre-empted or short of time, and goes on when it next runs.
# Submit it with `sbatch examples/slurm/sft.sbatch [flags]`, from where `megatron` works. See docs/clusters.md.
#SBATCH --job-name=sft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Ten minutes before the time limit, which must be enough for one step and one save.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# The tasks end each other after a failure. If srun killed them, the status below would be lost.
srun --kill-on-bad-exit=0 megatron sft \
    --model Qwen/Qwen3-8B \
    --dataset trl-lib/Capybara \
    --torch_dtype bfloat16 \
    --global_batch_size 64 \
    --lr 1e-5 \
    --save_steps 200 \
    --save_total_limit 2 \
    --output_dir output/slurm \
    "$@"
status=$?

# Slurm does not requeue a job that ends by itself, after that signal or in a pre-emption's grace time.
# scancel ends this shell too, so a cancelled job never gets here.
if ((status == 128 + $(kill -l USR1) || status == 128 + $(kill -l TERM))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
