#!/usr/bin/env bash
# Sets up .venv if need be, then runs the program or its tests.
#
#   ./launch.sh [COMMAND] [FLAGS]     the same as python -m tnf_jax.main
#   ./launch.sh test [PYTEST FLAGS]
#
# PYTHON chooses the interpreter of a new .venv, and TNF_JAX (cpu, cuda12, cuda13 or tpu) its JAX.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

accelerator() {
  if [[ -n ${TNF_JAX:-} ]]; then
    echo "$TNF_JAX"
  elif nvidia-smi -L >/dev/null 2>&1; then
    echo cuda12
  else
    echo cpu
  fi
}

# install NAME EXTRAS: does nothing unless the dependencies changed since NAME was installed.
install() {
  local stamp=$venv/.installed-$1 python=${PYTHON:-python3} jax wanted
  jax=$(accelerator)
  wanted="$jax $(cksum <"$root/pyproject.toml")"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing into $venv, with JAX for $jax. This takes a few minutes, once." >&2
  if [[ ! -x $venv/bin/pip ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "error: Python 3.11 or newer is needed. Name one, as in PYTHON=python3.12 $0" >&2
      exit 1
    fi
    "$python" -m venv "$venv"
  fi
  (cd "$root" && "$venv/bin/pip" install --quiet -e ".$2" "jax[$jax]" >&2)
  echo "$wanted" | tee "$venv/.installed-run" >"$stamp"
}

if [[ ${1:-} == test ]]; then
  shift
  install test '[test,onnx]'
  cd "$root"
  exec "$venv/bin/python" -m pytest "$@"
fi
install run ''
exec "$venv/bin/python" -m tnf_jax.main "$@"
