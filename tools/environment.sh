# Sourced by the other tools, which then run from the root of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

enter_environment() {
  local folder=$1 extras=$2 wanted
  [ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
  wanted="$extras $PWD $(cksum < setup.cfg)"
  if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
    "$folder/bin/python" -m pip install --quiet --upgrade pip
    "$folder/bin/python" -m pip install --quiet --editable ".[$extras]"
    echo "$wanted" > "$folder/installed"
  fi
  export PATH="$PWD/$folder/bin:$PATH"
}

need_ffmpeg() {
  command -v ffmpeg > /dev/null && return
  if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ffmpeg > /dev/null
  else
    echo "FFmpeg is needed: sudo apt-get install ffmpeg, or your system's equivalent" >&2
    exit 1
  fi
}
