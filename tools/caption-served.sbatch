#!/usr/bin/env bash
# sbatch tools/caption-served.sbatch MODEL SHARDS --out DIR [more flags of streamshards caption]
# Each task starts a server on its own GPU, captions its share through it, and stops it.
# The server is vLLM, or SGLang with ENGINE=sglang. Neither this script nor they have run on a GPU.
#SBATCH --job-name=caption
#SBATCH --array=0-31
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --requeue

task() {
  local model=$1 port=$((${FIRST_PORT:-18000} + SLURM_LOCALID))
  shift
  if [ "${ENGINE:-vllm}" = sglang ]; then
    python3 -m sglang.launch_server --model-path "$model" --host 127.0.0.1 --port "$port" &
  else
    vllm serve "$model" --host 127.0.0.1 --port "$port" --max-model-len 8192 &
  fi
  server=$!
  trap 'kill "$server" 2> /dev/null' EXIT
  until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/health"; do
    kill -0 "$server" 2> /dev/null || { echo "the server ended before it was ready" >&2; exit 1; }
    sleep 2
  done
  streamshards caption --quiet --server "http://127.0.0.1:$port/v1" --model "$model" \
    --concurrency 256 "$@"
}

# Only the first node has this file, so the function travels as text.
srun --kill-on-bad-exit=0 bash -c "$(declare -f task); task \"\$@\"" task "$@"
