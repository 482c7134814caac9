import json
import os

import pytest

import lorakit
from lorakit import UserError
from tests.runs import lines

TALKS = [
    [{"role": "user", "content": each}, {"role": "assistant", "content": each[::-1]}] for each in lines()
]
DATA = {
    "lines.txt": "\n".join(lines(30)),
    "people.csv": "\n".join(["speaker,text", *(f"{'AB'[n % 2]},{each}" for n, each in enumerate(lines(30)))]),
    "roles.jsonl": "\n".join(json.dumps({"messages": each}) for each in TALKS),
}


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    return lambda: set(tmp_path.glob("cache/data/*.arrow"))


@pytest.mark.parametrize("name", DATA)
def test_eval_and_share_use_the_entry_that_fit_made(tiny, tmp_path, entries, name):
    (tmp_path / name).write_text(DATA[name], "utf-8")
    settings = {
        "model": {"name": tiny},
        "train": {"max_steps": 1, "precision": "fp32"},
        "report": {"sample_tokens": 0},
    }
    result = lorakit.fit(tmp_path / name, output=tmp_path / "out", **settings)
    assert lorakit.evaluate(result.output).loss == pytest.approx(result.eval_loss, abs=1e-4)
    lorakit.share(result.output)
    assert len(entries()) == 1


def test_over_the_limit_the_entries_that_were_used_longest_ago_go(work, entries, monkeypatch):
    def entry_for(max_length):
        before = entries()
        for file in work.folder.glob("cache/data/*"):  # A minute passes.
            os.utime(file, (0, file.stat().st_mtime - 60))
        lorakit.preview(work.recipe, data={"max_length": max_length})
        return entries() - before

    first, _ = entry_for(100), entry_for(101)
    size = sum(file.stat().st_size for file in work.folder.glob("cache/data/*"))
    monkeypatch.setenv("LORAKIT_CACHE_GB", str(1.2 * size / 1e9))
    assert not entry_for(100)
    third = entry_for(102)
    assert entries() == first | third

    monkeypatch.setenv("LORAKIT_CACHE_GB", "0")
    assert entry_for(103) == entries() != set()
    monkeypatch.setenv("LORAKIT_CACHE_GB", "lots")
    with pytest.raises(UserError, match="LORAKIT_CACHE_GB is 'lots'"):
        entry_for(103)
