"""Each stated limit refuses its file with far less memory than the file would need."""

import gzip
import tracemalloc

import pytest

from lorakit.errors import UserError


def packed(start, unit, megabytes):
    """Gzip members join up, so a huge file takes no time to make."""
    return gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * megabytes


CASES = {
    "line.txt.gz": (b"", b"a", "line 1: longer than the limit of 10,000,000 characters"),
    "cell.csv.gz": (b'text\n"', b"a" * 999 + b"\n", "line 2: a quote does not close"),
    "record.jsonl.gz": (b'{"text": "', b"a", "line 1: a record is longer than the limit"),
    "deep.json.gz": (b'{"text": ', b"[", "nested deeper than the limit of 100"),
    "bomb.txt.gz": (b"", b" " * 9999 + b"\n", "unpacks to more than 200 times its size"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_gigabyte_is_refused_within_100_megabytes(read, name):
    start, unit, message = CASES[name]
    content = packed(start, unit, 1000)
    read("warm.txt", "The imports are not measured.")
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read(name, content, format="lines", encoding="utf-8")
        assert tracemalloc.get_traced_memory()[1] < 100 * 10**6
    finally:
        tracemalloc.stop()
