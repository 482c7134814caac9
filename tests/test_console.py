import io
import logging
import os
import sys
from collections.abc import Sequence, Sized

import numpy as np
import pandas as pd
import pytest

from lorakit.commands import command
from lorakit.console import Progress, no_warnings, showing_results, write
from lorakit.errors import UserError

logger = logging.getLogger("lorakit.some_module")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_notice_is_harmless_and_only_from_the_first_process(capsys, monkeypatch):
    logger.info("100% \x1b[2J")
    monkeypatch.setenv("RANK", "1")
    logger.info("again")
    assert capsys.readouterr() == ("", "100% \\x1b[2J\n")


def test_only_the_command_line_prints_results(capsys):
    write("Python prints no result")
    with showing_results():
        write("a result")
    assert capsys.readouterr() == ("a result", "")


def test_a_log_gets_the_first_and_last_line_of_progress_and_none_of_quick_work(capsys):
    for label, delay in (("step", 0), ("prompt", 3600)):
        with Progress(label, 3, delay=delay) as progress:
            for done in (1, 2, 3):
                progress.update(done)
    assert [line.split("  ")[0] for line in capsys.readouterr().err.splitlines()] == ["step 1/3", "step 3/3"]


def test_a_terminal_gets_a_bar_that_stays_below_the_notices(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with Progress("step", 2, delay=0) as progress:
        logger.info("aside")
        progress.update(2, "loss 1.5")
    above, last = (line.rpartition("\r")[2] for line in screen.getvalue().split("\n")[:-1])
    assert above == "aside"
    assert "| step 2/2  loss 1.5" in last


def test_libraries_are_quiet_only_for_a_while_and_unless_made_verbose():
    quiet, verbose, before = logging.getLogger("peft.x"), logging.getLogger("gguf"), dict(os.environ)
    verbose.setLevel(logging.INFO)
    with no_warnings():
        assert not quiet.isEnabledFor(logging.WARNING) and verbose.isEnabledFor(logging.INFO)
    verbose.setLevel(logging.NOTSET)
    assert quiet.isEnabledFor(logging.WARNING) and dict(os.environ) == before


def test_a_command_converts_numbers_and_leaves_rows_as_they_are():
    @command
    def echo(rows: str | os.PathLike[str] | Sized, count: int = 1, fast: bool = False):
        return rows, count, fast

    for rows in (pd.DataFrame({"a": [1]}), [{"a": 1}], {"a": [1]}):
        got, count, fast = echo(rows, np.int64(2), np.True_)
        assert got is rows and (type(count), count, fast) == (int, 2, True)
    with pytest.raises(UserError, match="count must be a whole number, not this list"):
        echo("a.txt", ["secret"])
    with pytest.raises(UserError, match="Did you mean count"):
        echo("a.txt", cuont=1)


@pytest.mark.parametrize("names", [iter(["a"]), {"a"}, pd.Series(["a"]), np.array(["a"])])
def test_a_command_takes_what_is_as_good_as_a_list(names):
    @command
    def echo(names: Sequence[str]):
        return names

    assert echo(names) == ["a"]
