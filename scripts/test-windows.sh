#!/usr/bin/env bash
# The tests on Windows' Python and wheels, under Wine. With arguments, it runs that Python with those instead.
# It needs micromamba, binutils, and Debian's wine and wine64. Set-up takes a few minutes and 2.5 GB, once.
set -euo pipefail
cd "$(dirname "$0")/.."
home=${EMULATED:-$PWD/.venv-emulated}/windows
export WINEPREFIX=$home/wine WINEDEBUG=-all

if [ ! "$home/ready" -nt constraints.txt ]; then
  rm -rf "$home"
  micromamba create -qy -r "$home/mamba" -p "$home/python" --platform win-64 -c conda-forge python=3.11
  rm -rf "$home/python/lib"  # It is laid out for Linux, and Wine would take it for Lib.
  # pip would choose the dependencies by the system that it runs on.
  .venv/bin/python -m uv pip install -q --target "$home/python/Lib/site-packages" --compile-bytecode \
    --python .venv/bin/python --python-platform windows --python-version 3.11 -c constraints.txt pip ".[dev]"
  # Wheels that are written in Rust need ProcessPrng, which Wine 8 has only under an older name.
  printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$home/random.def"
  as -o "$home/nothing.o" /dev/null
  ld -m i386pep --shared -e 0 -o "$home/python/bcryptprimitives.dll" "$home/random.def" "$home/nothing.o"
  WINEDLLOVERRIDES='mscoree,mshtml=' wine winecfg -v win10
  touch "$home/ready"
fi

export WINEPATH="Z:$home/python/Library/bin" PYTHONPATH="Z:$PWD"
# numpy needs more of the C runtime than Wine 8's has, and Intel's OpenMP more of its kernel.
export WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d' KMP_AFFINITY=disabled
# Linux lends AMX only to a process that asks, and Wine does not.
export ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16 MKL_ENABLE_INSTRUCTIONS=AVX512_E1
# Wine 8 says that it has made a link, and makes none.
export HF_HUB_DISABLE_SYMLINKS=1
[ $# -gt 0 ] || set -- -m pytest --numprocesses 2 --dist worksteal
# Under Wine, Python does not start if its output is a file.
/usr/lib/wine/wine64 "$home/python/python.exe" "$@" </dev/null 2>&1 | cat
