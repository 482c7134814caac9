"""Each stated limit refuses its file in a process that has less memory than the file would need."""

import gzip
import subprocess
import sys

import pytest

READ_UNDER_CAP = """
import resource, sys
from lorakit.data.formats import open_data
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection

resource.setrlimit(resource.RLIMIT_DATA, (200 * 2**20,) * 2)
data = DataSection(train=sys.argv[1], format="lines", encoding="utf-8")
try:
    format_, sources = open_data(data, Tally())
    for record in format_.records(sources, data, Tally()):
        pass
except UserError as error:
    print(error)
"""


def packed(start, unit, megabytes):
    """Gzip members join up, so a huge file takes no time to make."""
    return gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * megabytes


CASES = {
    "line.txt.gz": (b"", b"a", "line 1: longer than the limit of 10,000,000 characters"),
    "cell.csv.gz": (b'text\n"', b"a" * 999 + b"\n", "line 2: a row passes the limit"),
    "row.csv.gz": (
        b'id,text\n1,x\n"a',
        b'\n",' + b"some words," * 999 + b'"',
        "line 3: a row passes the limit",
    ),
    "record.jsonl.gz": (b'{"text": "', b"a", "line 1: a record is longer than the limit"),
    "deep.json.gz": (b'{"text": ', b"[", "nested deeper than the limit of 100"),
    "bomb.txt.gz": (b"", b"a" * 9999 + b"\n", "unpacks to more than 200 times its size"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("name", CASES)
def test_a_gigabyte_is_refused_within_200_megabytes(tmp_path, name):
    start, unit, message = CASES[name]
    (tmp_path / name).write_bytes(packed(start, unit, 1000))
    command = [sys.executable, "-c", READ_UNDER_CAP, str(tmp_path / name)]
    assert message in subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
