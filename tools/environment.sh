# Sourced by the other tools, which then run from the root of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

kernel_checksum() {
  cat setup.py streamshards/transforms/image/kernel/* streamshards/sources/tar/*.c | cksum
}

# Takes a folder, our extras, and any further requirements.
enter_environment() {
  local folder=$1 extras=$2 wanted
  shift 2
  want_libjpeg
  [ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
  wanted="$extras $* $PWD $(cksum < setup.cfg) $(kernel_checksum)"
  if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
    "$folder/bin/python" -m pip install --quiet --upgrade pip
    "$folder/bin/python" -m pip install --quiet --editable ".[$extras]" "$@"
    echo "$wanted" > "$folder/installed"
  fi
  export PATH="$PWD/$folder/bin:$PATH"
}

can_use_apt() {
  [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null
}

apt_install() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" > /dev/null
}

# The image kernel is built only with these. Without them its tests are skipped.
want_libjpeg() {
  echo '#include <jconfig.h>' | cc -E - &> /dev/null && return
  if can_use_apt; then apt_install gcc libc6-dev libjpeg-dev; fi
}

need_ffmpeg() {
  command -v ffmpeg > /dev/null && return
  if can_use_apt; then
    apt_install ffmpeg
  else
    echo "FFmpeg is needed: sudo apt-get install ffmpeg, or your system's equivalent" >&2
    exit 1
  fi
}
