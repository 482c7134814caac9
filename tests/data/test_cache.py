import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lorakit
from lorakit import UserError
from lorakit.data import dataset

LINES = "".join(f"the quick fox number {n}\n" for n in range(20))


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    return lambda: {path.parent for path in tmp_path.glob("cache/data/*/*")}


@pytest.fixture
def writes(monkeypatch):
    """The files of tokens that the cache writes."""
    paths, real = [], dataset.new_file
    monkeypatch.setattr(dataset, "new_file", lambda path: paths.append(path) or real(path))
    return paths


def test_a_second_run_reads_the_cache_and_tells_the_same(examples, writes):
    first, second = (examples(LINES + "\n", "a.txt", max_length=4) for _ in range(2))
    assert first == second and len(writes) == 1 and "split or cut" in first.told and first.dropped


def test_an_edit_of_the_same_size_and_time_is_seen(write, tiny, writes):
    for text in ("hello", "jello"):
        os.utime(file := write(text, "a.txt"), (0, 0))
        lorakit.preview(file, model={"name": tiny})
    assert len(writes) == 2


@pytest.mark.parametrize("name", [dataset.TOKENS, dataset.SUMMARY])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-20])])
def test_a_damaged_entry_is_written_again(examples, writes, name, damage):
    expected = examples(LINES, "a.txt")
    damage(writes[0].with_name(name))
    assert examples(LINES, "a.txt") == expected and len(writes) == 2


def test_a_failed_run_leaves_no_entry(examples, entries):
    with pytest.raises(UserError, match="line 2"):
        examples('{"text": "a"}\n{')
    assert not entries()


def test_runs_at_once_write_one_entry_and_start_no_process(examples, write, tiny, writes, monkeypatch):
    # Worker processes re-run an unguarded script where they are spawned, as on Windows.
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process started")
    )
    examples("warm the imports up", "a.txt")
    file = write(LINES, "a.txt")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: lorakit.preview(file, model={"name": tiny}), range(4)))
    assert results == results[:1] * 4 and len(writes) == 2


def test_a_cache_that_cannot_be_written_names_the_remedy(examples, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "a.txt"))
    with pytest.raises(UserError, match="set LORAKIT_CACHE"):
        examples("hello", "a.txt")


def test_over_the_limit_the_entries_that_were_used_longest_ago_go(examples, entries, monkeypatch):
    def entry_for(max_length):
        before = entries()
        for entry in before:  # A minute passes.
            os.utime(entry, (0, entry.stat().st_mtime - 60))
        examples(LINES, "a.txt", max_length=max_length)
        return entries() - before

    first, _ = entry_for(100), entry_for(101)
    size = sum(file.stat().st_size for entry in entries() for file in entry.iterdir())
    monkeypatch.setenv("LORAKIT_CACHE_GB", str(1.2 * size / 1e9))
    assert not entry_for(100)
    third = entry_for(102)
    assert entries() == first | third

    monkeypatch.setenv("LORAKIT_CACHE_GB", "0")
    assert entry_for(103) == entries() != set()
    monkeypatch.setenv("LORAKIT_CACHE_GB", "lots")
    with pytest.raises(UserError, match="LORAKIT_CACHE_GB is 'lots'"):
        entry_for(103)
