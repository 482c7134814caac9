import sys
from pathlib import Path

import pytest

from tests.runs import python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")
def test_killed_runs_end_bit_equal():
    output = python(
        "-m", "benchmarks.soak", "--kills=6", "--steps=9", cwd=Path(__file__).parents[2], timeout=280
    )
    assert output.count("ended bit-equal") == 3
