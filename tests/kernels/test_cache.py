"""Whatever has happened to the kernel cache, the next command compiles what it needs and goes on."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numba import prange

from lorakit.fast.ops import float_obstacle
from tests.models import needs_int8
from tests.runs import python

pytestmark = needs_int8


def zero_the_middle(file):
    """The file still unpickles, and its machine code is gone."""
    content = file.read_bytes()
    start, end = len(content) // 20, len(content) // 4
    file.write_bytes(content[:start] + bytes(end - start) + content[end:])


DAMAGE = {
    "emptied code": ("*.nbc", lambda file: file.write_bytes(b"")),
    "zeroed code": ("*.nbc", zero_the_middle),
    "zeroed index": ("*.nbi", lambda file: file.write_bytes(bytes(file.stat().st_size))),
    "lost checksum": ("checksum", Path.unlink),
}


def fill(threads, out):
    for n in prange(threads):
        out[n] = 7


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, and says whether it had to be compiled."""
    from numba.core import event

    from lorakit.fast.compiler import kernel

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def compiles():
        with event.install_recorder("numba:compile") as events:
            kernel(fill)(out := np.zeros(1024))
        assert out[0] == 7
        return bool(events.buffer)

    return compiles


@pytest.mark.parametrize(("pattern", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_kernel_is_compiled_again_once(compiles, tmp_path, pattern, damage):
    assert (compiles(), compiles()) == (True, False)
    [file] = tmp_path.rglob(pattern)
    damage(file)
    assert (compiles(), compiles()) == (True, False)


@pytest.mark.parametrize("failing", ["os.replace", "os.mkdir", "pathlib.Path.write_bytes"])
def test_a_full_disk_only_costs_the_time_to_compile(compiles, failing, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(failing, full)
        assert compiles()
    assert (compiles(), compiles()) == (True, False)


COMMANDS = """
import errno, json, os, sys
import lorakit

def replace(source, target, real=os.replace):
    if str(target).endswith(".nbc"):
        raise OSError(errno.ENOSPC, "No space left on device")
    real(source, target)

if sys.argv[1] == "full":
    os.replace = replace
steps, found = lorakit.fit("recipe.yaml").steps, lorakit.doctor()
print(json.dumps([steps, found.problems, found.fast_paths]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("disk", ["roomy", "full"])
def test_fit_and_doctor_keep_their_kernels(work, disk):
    work.fit("warm")
    assert not float_obstacle()
    cache = shutil.copytree(os.environ["NUMBA_CACHE_DIR"], work.folder / "kernels")
    for pattern, damage in (
        ("_activate-*/*/*.nbc", zero_the_middle),
        ("_softmax-*/*/*.nbi", DAMAGE["emptied code"][1]),
    ):
        files = list(cache.rglob(pattern))
        assert files
        for file in files:
            damage(file)
    said = python(
        "-c", COMMANDS, disk, cwd=work.folder, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}, timeout=280
    )
    steps, problems, paths = json.loads(said.splitlines()[-1])
    assert (steps, problems) == (4, [])
    assert any("compiled kernels" in path for path in paths)
