#!/usr/bin/env bash
# The kernels' tests and a small fit, resume and merge on Arm's Python and wheels, under qemu.
# It needs micromamba, and Debian's qemu-user and libc6-arm64-cross. Set-up takes a few minutes and 5 GB, once.
set -euo pipefail
cd "$(dirname "$0")/.."
home=${EMULATED:-$PWD/.venv-emulated}/arm

if [ ! "$home/ready" -nt constraints.txt ]; then
  rm -rf "$home"
  micromamba create -qy -r "$home/mamba" -p "$home/python" --platform linux-aarch64 -c conda-forge python=3.11
  .venv/bin/python -m uv pip install -q --target "$home/python/lib/python3.11/site-packages" --compile-bytecode \
    --python .venv/bin/python --python-platform aarch64-manylinux_2_31 --python-version 3.11 -c constraints.txt \
    . hypothesis pytest pytest-timeout
  mkdir -p "$home/root/proc"
  ln -s /usr/aarch64-linux-gnu/lib "$home/root/lib"
  # LLVM and torch look for the CPU's features in this file, and qemu would show them the host's.
  for core in $(seq 0 $(($(nproc) - 1))); do
    printf '%s\t: %s\n' processor "$core" Features 'fp asimd atomics fphp asimdhp cpuid asimdrdm asimddp' \
      'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0c 'CPU revision' 1
    echo
  done > "$home/root/proc/cpuinfo"
  touch "$home/ready"
fi

[ $# -gt 0 ] || set -- -m pytest -m 'not real' --timeout 0 -rs tests/kernels/test_compiled.py tests/test_smoke.py
PYTHONPATH=$PWD exec qemu-aarch64 -L "$home/root" -cpu neoverse-n1 "$home/python/bin/python3.11" "$@"
