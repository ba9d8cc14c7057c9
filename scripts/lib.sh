# Shared by the scripts; source it from bash.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MOE_ROUTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/moe-router}

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# Installs the Debian or Ubuntu packages that are missing.
need_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "not Debian or Ubuntu: assuming that you have the equivalents of $*"
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "run this as root first: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs Python tools from PyPI into $cache/tools/bin.
need_python_tools() {
  if [[ ! -x $cache/tools/bin/pip ]]; then
    need_packages python3 python3-venv
    python3 -m venv "$cache/tools"
  fi
  (($# == 0)) || "$cache/tools/bin/pip" install --quiet "$@" >&2
}

# Installs the system's part of what a build needs, and any more packages that are named.
need_build_packages() {
  local packages
  mapfile -t packages <"$root/scripts/build-packages.txt"
  need_packages "${packages[@]}" "$@"
}

need_build_tools() {
  need_build_packages "$@"
  "$root/scripts/onednn-env" || say "oneDNN could not be fetched, so there will be no cpu_amx"
}

need_test_tools() {
  need_build_tools abigail-tools doctest-dev git libboost-context-dev locales pkg-config "$@"
}

# configure FOLDER [CMAKE OPTION ...]: says which plugins are left out, and why.
configure() {
  local folder=$1 first=() log
  shift
  if [[ ! -e $folder/CMakeCache.txt ]]; then
    first=(-G Ninja)
    if command -v ccache >/dev/null; then
      first+=(-DCMAKE_C_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
    fi
  fi
  log=$(cmake -S "$root" -B "$folder" "${first[@]}" "$@") || die "$log"
  grep 'Leaving out' <<<"$log" >&2 || true
}

# binding_settings BUILD [SETTING ...]: sets the array `settings` for pip or uv. With a finished
# build tree they compile only the binding. Without one they compile everything, with the SETTINGs.
binding_settings() {
  local build=$1
  shift
  if [[ -e $build/lib/libmoe_router.so ]]; then
    say "building the binding against $build"
    settings=(-Ccmake.source-dir=python -Ccmake.define.MOER_BUILD_TREE="$build")
  else
    say "building the package"
    need_build_packages
    settings=("$@")
  fi
}

# run_ctest FOLDER [CTEST OPTION ...]: ends with what the tests skipped, and why.
run_ctest() {
  local folder=$1
  shift
  ctest --test-dir "$folder" --output-on-failure --no-tests=error --parallel "$(nproc)" "$@"
  grep -ah '^SKIPPED' "$folder/Testing/Temporary/LastTest.log" | sort -u || true
}
