# shellcheck shell=bash
# Sourced by the other scripts, from the checkout's root: installs what they need.

# need_packages DEBIAN_PACKAGE...
# Installs those that are missing on Debian or Ubuntu. Elsewhere it can only name them.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This needs your system's equivalents of these Debian packages: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  # Scripts that run side by side take turns.
  local apt=("${as_root[@]}" flock /etc/apt env DEBIAN_FRONTEND=noninteractive apt-get)
  "${apt[@]}" update -qq
  "${apt[@]}" install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
  need_packages g++ cmake ninja-build libeigen3-dev nlohmann-json3-dev libcli11-dev
  export CMAKE_GENERATOR=Ninja # make builds the targets that it is given one after another
}

# Puts a Python with requirements-dev.txt first on PATH. PyTorch is large, so all checkouts share it.
need_python() {
  local venv=${HYPEREXPERT_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/hyperexpert/venv}
  if [[ ! -x $venv/bin/pip ]]; then
    need_packages python3 python3-venv
    python3 -m venv "$venv"
  fi
  "$venv/bin/pip" install --quiet --no-compile -r requirements-dev.txt
  PATH=$venv/bin:$PATH
  unset PYTHONDONTWRITEBYTECODE # or each of the tests' processes compiles PyTorch's sources again
}

# Builds the wheel into build/wheel, and puts its compiled engine beside the package's sources.
need_engine() {
  need_packages python3-dev
  rm -rf build/wheel
  # The GPU's engine takes minutes to compile. scripts/gpu-check builds it, where it can run.
  HYPEREXPERT_CUDA=OFF pip wheel --quiet --no-deps --no-build-isolation \
    --config-settings build-dir=build/engine --wheel-dir build/wheel .
  python -m zipfile --extract build/wheel/*.whl build/wheel/unpacked
  install build/wheel/unpacked/hyperexpert/_engine*.so python/hyperexpert/
}
