"""How often a file is opened, and what the sniffers keep of it."""

import sys
from collections import Counter

import pytest

from lorakit.data.sources.opening import training_sources
from lorakit.data.tally import Tally
from lorakit.recipe import DataSection

ROWS = range(30)
FILES = {
    "a.csv": "prompt,completion\n" + "".join(f"café {n},{n}\n" for n in ROWS),
    "a.jsonl": "".join(f'{{"prompt": "café {n}", "completion": "{n}"}}\n' for n in ROWS),
    "a.txt": "".join(f"café {n}\n" for n in ROWS),
}


@pytest.fixture(scope="module")
def opened():
    """An audit hook cannot be removed, so there is one for all tests."""
    counts = Counter()
    sys.addaudithook(lambda event, args: event == "open" and counts.update([str(args[0])]))
    return counts


@pytest.fixture(params=["utf-8", "utf-16", "cp1252"])
def save(request, tmp_path, opened):
    def save(name):
        (tmp_path / name).write_bytes(FILES[name].encode(request.param))
        opened.clear()
        return str(tmp_path / name)

    return save


def test_all_sniffers_share_one_opening(save, opened):
    path = save("a.txt")
    [file] = training_sources(DataSection(train=path), Tally())
    assert file.head == FILES["a.txt"]
    assert opened[path] == 1


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_table_is_opened_to_sniff_for_its_first_row_and_to_read(save, opened, name):
    path = save(name)
    [table] = training_sources(DataSection(train=path), Tally())
    assert table.first_row.cells == {"prompt": "café 0", "completion": "0"}
    assert next(table.rows(Tally())) == table.first_row
    assert opened[path] == 3
