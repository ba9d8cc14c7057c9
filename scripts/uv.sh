# Installs uv and sets $uv; source it after lib.sh.

uv=$cache/tools/bin/uv

[[ -x $uv ]] || need_python_tools uv

# uv reads none of pip's settings, so pass on those that say where packages come from.
adopt_pip_setting() {
  local key=$1 variable=$2 from_environment value
  [[ -z ${!variable:-} ]] || return 0
  from_environment=PIP_$(tr a-z- A-Z_ <<<"$key")
  value=${!from_environment:-$("$cache/tools/bin/pip" config get "install.$key" 2>/dev/null ||
    "$cache/tools/bin/pip" config get "global.$key" 2>/dev/null || true)}
  [[ -z $value ]] || export "$variable=${value//$'\n'/ }"
}
adopt_pip_setting index-url UV_DEFAULT_INDEX
adopt_pip_setting extra-index-url UV_INDEX
adopt_pip_setting cert SSL_CERT_FILE
export UV_SYSTEM_CERTS=1 UV_PYTHON_DOWNLOADS=never UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180}
