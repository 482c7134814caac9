"""Whatever has happened to the kernel cache, the next command compiles what it needs and goes on."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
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


@pytest.fixture
def packing(tmp_path, monkeypatch):
    """Packs a weight, and says what the matrix holds and whether it had to be packed anew."""
    from lorakit.fast import int8

    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path))

    def pack(weight, **options):
        with mock.patch.object(int8, "_pack", wraps=int8._pack) as spy:
            matrix = int8.Int8Matrix(weight, **options)
        return matrix(torch.ones(2, weight.shape[1])).tolist(), spy.called

    return pack


def square(seed=0):
    return torch.randn((320, 320), generator=torch.Generator().manual_seed(seed))


def test_packed_weights_are_found_by_all_that_they_depend_on(packing):
    first, _ = packing(square())
    assert packing(square()) == (first, False)
    biased, _ = packing(square(), bias=torch.ones(320))
    torch.testing.assert_close(torch.tensor(biased), torch.tensor(first) + 1)
    changed = square()
    changed[-1, -1] += 1
    for weight in (changed, square().T, square().view(160, 640), square().half(), square().bfloat16()):
        assert packing(weight)[1]
        assert not packing(weight)[1]
    assert packing(square(), prepare=lambda rows: 2 * rows)[1]


@pytest.mark.parametrize("damage", [zero_the_middle, lambda file: os.truncate(file, 99), Path.unlink])
def test_damaged_packed_weights_are_packed_again(packing, tmp_path, damage):
    first, _ = packing(square())
    damage(*(tmp_path / "int8").iterdir())
    assert [packing(square()), packing(square())] == [(first, True), (first, False)]


def test_weights_are_packed_where_nothing_can_be_kept(packing, tmp_path):
    (tmp_path / "int8").write_text("in the way")
    first, _ = packing(square())
    assert packing(square()) == (first, True)


def test_only_packed_weights_that_lay_unused_make_room(packing, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE_GB", str(1.5 * 320**2 / 1e9))
    assert [packing(square(seed))[1] for seed in (0, 1, 1, 0)] == [True, True, True, False]
    os.utime(*(tmp_path / "int8").iterdir(), (0, 0))
    assert [packing(square(seed))[1] for seed in (1, 1, 0)] == [True, False, True]
