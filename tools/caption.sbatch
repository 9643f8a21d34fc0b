#!/usr/bin/env bash
# sbatch tools/caption.sbatch SHARDS --out DIR [more flags of streamshards caption]
# 32 array elements of 8 tasks make 256 ranks. Submit it again, at any size, to finish the rest.
# All elements get the same SHARDS, and each task takes its share of them.
#SBATCH --job-name=caption
#SBATCH --array=0-31
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
srun --kill-on-bad-exit=0 streamshards caption --quiet "$@"
