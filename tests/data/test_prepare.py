import json
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorakit.data import dataset
from lorakit.data import tokenizer as tokenizing
from lorakit.data.prepare import prepare
from lorakit.data.template import TemplateConfig
from lorakit.errors import UserError
from lorakit.recipe import DataSection, Recipe, TokensSection, TrainSection
from tests.models import target_count

LINES = "".join(f"the quick fox number {n}\n" for n in range(100))
TEXTS = st.lists(st.sampled_from(["hello", " the", " ", "é", "😀", "<|endoftext|>", "."])).map("".join)
# The fixtures only give a folder and a tokenizer, which the examples may share.
reusing_fixtures = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def prepare_text(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))

    def prepare_text(content, name="a.txt", *, seed=0, add=(), inherited=(), **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        data, tokens = DataSection(train=str(tmp_path / name), **keys), TokensSection(add=list(add))
        layout = TemplateConfig(tokens=tuple(inherited))
        return prepare(
            Recipe(data=data, tokens=tokens, train=TrainSection(seed=seed)), tokenizer, 128, layout
        )

    return prepare_text


def learned(*parts):
    return [int(id_) for each in rows(*parts) for id_ in each["input_ids"][1:][each["loss_mask"][1:]]]


def rows(*parts):
    return [each for part in parts if part for each in part.dataset]


def one_pass(tokenizer, text):
    return [*tokenizer(text, split_special_tokens=True).input_ids, tokenizer.eos_token_id]


def as_json_lines(pairs):
    return "".join(
        json.dumps({"prompt": prompt, "completion": completion}) + "\n" for prompt, completion in pairs
    )


def told(prepared, words):
    return next((notice for notice in prepared.notices if words in notice), "")


@reusing_fixtures
@given(st.lists(TEXTS).map("\n".join).filter(str.strip), st.integers(2, 20), st.integers(0, 9))
def test_running_text_is_all_trained_on_but_one_held_out_piece(
    prepare_text, tokenizer, text, max_length, seed
):
    prepared = prepare_text(text, format="text", max_length=max_length, eval_fraction=0.3, seed=seed)
    train, held, whole = learned(prepared.train), learned(prepared.validation), one_pass(tokenizer, text)
    assert any(train[:cut] + held + train[cut:] == whole for cut in range(len(train) + 1))


@reusing_fixtures
@given(st.lists(TEXTS), st.integers(2, 20))
def test_every_line_is_trained_on_held_out_or_counted(prepare_text, tokenizer, lines, max_length):
    lines = [*lines, "hi"]
    prepared = prepare_text("\n".join(lines), format="lines", max_length=max_length, eval_fraction=0.3)
    kept = [line for line in lines if line.strip()]
    expected = [id_ for line in kept for id_ in one_pass(tokenizer, line)]
    assert Counter(learned(prepared.train, prepared.validation)) == Counter(expected)
    assert sum(prepared.dropped.values()) == len(lines) - len(kept)


@reusing_fixtures
@given(st.lists(st.tuples(TEXTS, TEXTS)), st.integers(2, 20))
def test_every_token_of_a_pair_is_used_or_counted(prepare_text, tokenizer, pairs, max_length):
    pairs = [*pairs, ("hi", "there")]
    prepared = prepare_text(as_json_lines(pairs), "a.jsonl", max_length=max_length, eval_fraction=0.3)
    kept = [pair for pair in pairs if pair[1].strip()]
    examples = rows(prepared.train, prepared.validation)
    expected = [id_ for _, completion in kept for id_ in one_pass(tokenizer, completion)]
    assert Counter(learned(prepared.train, prepared.validation)) == Counter(expected)
    assert prepared.dropped.get("rows without a completion", 0) == len(pairs) - len(kept)

    is_cut = any(len(one_pass(tokenizer, prompt + "\n")) - 1 >= max_length for prompt, _ in kept)
    assert "prompt tokens beyond max_length" in prepared.dropped or not is_cut
    assert all(0 < target_count(each) < len(each["input_ids"]) <= max_length for each in examples)


def test_rows_as_running_text_are_documents_in_one_stream(prepare_text, tokenizer):
    prepared = prepare_text("text\nhello\nthere you\n", "a.csv", format="text")
    assert learned(prepared.train) == one_pass(tokenizer, "hello") + one_pass(tokenizer, "there you")
    assert len(prepared.train) == 1


@pytest.mark.parametrize(("name", "content"), [("a.txt", "hello world"), ("a.csv", "text\nhello world\n")])
def test_data_too_small_to_split_trains_whole(prepare_text, tokenizer, name, content):
    prepared = prepare_text(content, name)
    assert learned(prepared.train) == one_pass(tokenizer, "hello world")
    assert prepared.validation is None and told(prepared, "too small")
    assert (prepared.max_length, [each.text for each in prepared.sample_prompts]) == (128, ["hello"])


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", ""), ("a.txt", " \n\n"), ("a.csv", ""), ("a.csv", "text\n"), ("a.json", "[]")],
)
def test_empty_data_is_one_clear_error(prepare_text, name, content):
    with pytest.raises(UserError, match=f"{name}: the data is empty"):
        prepare_text(content, name)


def test_max_length_beyond_the_model_is_refused(prepare_text):
    with pytest.raises(UserError, match="2048, but the model's limit is 128"):
        prepare_text("hi", max_length=2048)


def test_rows_that_share_a_prompt_stay_on_one_side(prepare_text):
    content = as_json_lines((f"{'Qq'[n % 2]}uestion {n // 4}", f"answer {n}") for n in range(80))
    prepared = prepare_text(content, "a.jsonl")
    train, held = (
        {
            prepared.template.tokenizer.decode(each["input_ids"][~each["loss_mask"]]).lower().strip()
            for each in part.dataset
        }
        for part in (prepared.train, prepared.validation)
    )
    assert (len(prepared.validation), len(held), train & held) == (8, 2, set())
    assert (
        len(prepared.sample_prompts) == 4
        and {prompt.text.lower() for prompt in prepared.sample_prompts} <= held
    )


def test_the_fingerprint_follows_the_examples_and_the_split_only(prepare_text, monkeypatch):
    first = prepare_text(LINES).fingerprint
    assert prepare_text(LINES, seed=1).fingerprint != first
    assert prepare_text(LINES.replace("42", "24")).fingerprint != first
    monkeypatch.setattr(dataset, "BATCH_TOKENS", 50)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 500)
    assert prepare_text("text\r\n" + LINES.replace("\n", "\r\n"), "moved.csv").fingerprint == first


@pytest.mark.parametrize("format_", ["text", "lines"])
def test_overlap_with_a_held_out_file_is_found(prepare_text, tmp_path, format_):
    (tmp_path / "copied.txt").write_text(LINES[LINES.index("the quick fox number 37") :])
    (tmp_path / "other.txt").write_text(LINES.replace("fox", "dog"))
    copied = prepare_text(LINES, format=format_, eval=str(tmp_path / "copied.txt"))
    assert copied.overlap and told(copied, "flatters")
    assert prepare_text(LINES, format=format_, eval=str(tmp_path / "other.txt")).overlap == 0


def test_duplicates_are_kept_and_counted(prepare_text):
    prepared = prepare_text("a\nb\na\na\n", eval_fraction=0)
    assert (len(prepared.train), prepared.duplicates) == (4, 2)


def test_tokens_are_recognised_only_when_listed(prepare_text, tokenizer):
    text, end = "<Ann> hi<|endoftext|>you<|endoftext|>", tokenizer.eos_token_id
    plain = prepare_text(text, add=["<Ann>", "[PAD]"])
    assert learned(plain.train).count(end) == 1
    assert told(plain, "<|endoftext|>").endswith(": 2.") and told(plain, "([PAD])").endswith(": 1.")

    listed = prepare_text(text, add=["<|endoftext|>"], inherited=["<Ann>"])
    assert listed.template.config.tokens == ("<Ann>", "<|endoftext|>")
    assert learned(listed.train) == [*tokenizer(text).input_ids, end]


def test_a_split_is_a_mapped_data_set(prepare_text, monkeypatch):
    monkeypatch.setattr(dataset, "BATCH_TOKENS", 100)
    train = prepare_text(LINES).train
    assert isinstance(train.dataset, datasets.Dataset) and train.dataset.cache_files
    assert train.dataset[0].keys() == {"input_ids", "loss_mask"}
    assert train.lengths.tolist() == [len(each["input_ids"]) for each in train.dataset]
    assert (train.token_count, train.target_count) == (train.lengths.sum(), len(learned(train)))


@pytest.fixture
def writes(monkeypatch):
    """The files that the cache writes."""
    paths, real = [], dataset.new_file
    monkeypatch.setattr(dataset, "new_file", lambda path: paths.append(path) or real(path))
    return paths


def test_a_second_run_reads_the_cache_and_tells_the_same(prepare_text, writes):
    first, second = (prepare_text(LINES + "\n", max_length=4) for _ in range(2))
    assert len(writes) == 1 and told(first, "split") and first.dropped
    assert (first.fingerprint, first.notices, first.dropped) == (
        second.fingerprint,
        second.notices,
        second.dropped,
    )


def test_an_edit_of_the_same_size_and_time_is_seen(prepare_text, tmp_path):
    first, stat = prepare_text("hello"), (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("jello")
    os.utime(tmp_path / "a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare_text(None).fingerprint != first.fingerprint


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-20])])
def test_a_damaged_entry_is_written_again(prepare_text, writes, suffix, damage):
    expected = learned(prepare_text(LINES).train)
    damage(writes[0].with_suffix(suffix))
    assert learned(prepare_text(LINES).train) == expected and len(writes) == 2


def test_a_failed_run_leaves_no_entry(prepare_text, tmp_path):
    with pytest.raises(UserError, match="line 2"):
        prepare_text('{"text": "a"}\n{', "a.jsonl")
    assert [path.name for path in (tmp_path / "cache").rglob("*.*") if path.suffix != ".lock"] == []


def test_runs_at_once_write_one_entry_and_start_no_process(prepare_text, tmp_path, writes, monkeypatch):
    # Worker processes re-run an unguarded script where they are spawned, as on Windows.
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process started")
    )
    prepare_text("warm the tokenizer up")
    (tmp_path / "a.txt").write_text(LINES)
    with ThreadPoolExecutor(4) as pool:
        fingerprints = set(pool.map(lambda _: prepare_text(None).fingerprint, range(4)))
    assert (len(fingerprints), len(writes)) == (1, 2)


def test_a_cache_that_cannot_be_written_names_the_remedy(prepare_text, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "a.txt"))
    with pytest.raises(UserError, match="set LORAKIT_CACHE"):
        prepare_text("hello")
