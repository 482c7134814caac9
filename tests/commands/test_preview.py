import json
import os
import shutil
import subprocess
import sys

import pytest

from lorakit.cli import main
from lorakit.commands.preview import preview, print_records
from lorakit.console import showing_results
from lorakit.errors import UserError


@pytest.fixture
def pairs(tmp_path):
    rows = [f"question {n},answer {n}" for n in range(20)]
    (tmp_path / "a.csv").write_text("\n".join(["prompt,completion", *rows, "unanswered,"]))
    return tmp_path / "a.csv"


def test_counts_are_returned_and_notices_go_to_stderr(pairs, tiny, capsys):
    result = preview(pairs, model={"name": tiny})
    assert (result.format, result.examples, result.eval_examples, result.max_length) == ("pairs", 18, 2, 128)
    assert 0 < result.target_tokens < result.tokens
    assert result.dropped == {"rows without a completion": 1}
    out, err = capsys.readouterr()
    assert out == "" and "Format: pairs" in err


@showing_results()
def test_show_draws_counts_lengths_and_learned_tokens(pairs, tiny, capsys):
    preview(pairs, model={"name": tiny}, data={"eval_fraction": 0})
    out = capsys.readouterr().out
    assert "rows without a completion: 1" in out and "█" in out
    assert "question 0\n[[answer 0<|endoftext|>]]" in out


@showing_results()
def test_a_preview_sends_the_terminal_no_controls(tmp_path, tiny, capsys):
    (tmp_path / "a.txt").write_text("\x1b[2J[bold]hi")
    preview(tmp_path / "a.txt", model={"name": tiny})
    assert r"[[\x1b[2J[bold]hi<|endoftext|>]]" in capsys.readouterr().out


@showing_results()
def test_what_scrubbing_replaced_is_shown_and_never_cached(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    rows = ["Ann,call +44 7700 900123", "Bo,is it +44 7700 900123?", "Ann,yes in Larkfield"]
    (tmp_path / "a.csv").write_text("\n".join(["speaker,text", *rows]))
    for _ in ("written", "read from the cache"):
        result = preview(tmp_path / "a.csv", model={"name": tiny}, chat={"private_words": ["larkfield"]})
        assert "phone 2 +44 7700 900123 Scrubbed: word 1 Larkfield" in " ".join(
            capsys.readouterr().out.split()
        )
    kept = repr(result).encode() + b"".join(path.read_bytes() for path in tmp_path.glob("cache/*/*/*"))
    assert b"900123" not in kept and b"arkfield" not in kept


def test_a_new_model_has_the_context_of_the_recipe(pairs, tiny):
    assert (
        preview(pairs, model={"name": tiny}, train={"method": "scratch"}, scratch={"context": 300}).max_length
        == 300
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / ".lorakit-incoming").touch(), "half written"),
        (lambda folder: (folder / "tokenizer_config.json").unlink(), "lacks the token"),
    ],
)
def test_an_adapter_that_fit_would_refuse_is_refused(pairs, trained, tmp_path, damage, message):
    folder = shutil.copytree(trained.output, tmp_path / "adapter")
    assert preview(pairs, model={"name": folder}).examples == 18
    damage(folder)
    with pytest.raises(UserError, match=message):
        preview(pairs, model={"name": folder})


def test_records_need_no_model(pairs, capsys):
    print_records(pairs, model={"name": "no/such-model"})
    out, err = capsys.readouterr()
    expected = [{"prompt": f"question {n}", "completion": f"answer {n}"} for n in range(20)]
    assert list(map(json.loads, out.splitlines())) == expected
    assert "Dropped rows without a completion: 1." in err


def test_examples_are_printed_with_their_masks_and_spans(pairs, tiny, tokenizer, capsys):
    assert main(["preview", str(pairs), "--model.name", tiny, "--data.eval_fraction", "0", "--examples"]) == 0
    out, err = capsys.readouterr()
    first, *others = map(json.loads, out.splitlines())
    prompt, answer = (tokenizer(text).input_ids for text in ("question 0\n", "answer 0<|endoftext|>"))
    assert first == {
        "input_ids": prompt + answer,
        "loss_mask": [False] * len(prompt) + [True] * len(answer),
        "spans": [
            {"text": "question 0\n", "learned": False},
            {"text": "answer 0<|endoftext|>", "learned": True},
        ],
    }
    assert len(others) == 19 and "Dropped rows without a completion: 1." in err


def test_no_records_is_an_error(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(UserError, match="the data is empty"):
        print_records(tmp_path / "a.txt")


def test_records_survive_an_ascii_locale_and_import_no_heavy_library(tmp_path):
    (tmp_path / "a.txt").write_bytes("Zoë 😀\n\x9b日本\n".encode())
    script = (
        "import sys, lorakit.commands.init; from lorakit.commands.preview import print_records;"
        "print_records(sys.argv[1]); assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, str(tmp_path / "a.txt")]
    out = subprocess.run(command, env=ascii_only, capture_output=True, check=True, timeout=60).stdout
    assert [json.loads(line)["text"] for line in out.splitlines()] == ["Zoë 😀", "\x9b日本"]
