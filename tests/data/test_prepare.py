import json
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorakit.data import cache, encoder, store
from lorakit.data.prepare import prepare
from lorakit.data.template import Layout
from lorakit.errors import UserError
from lorakit.recipe.keys import DataSection, TokensSection

LINES = "".join(f"the quick fox number {n}\n" for n in range(100))
TEXTS = st.lists(st.sampled_from(["hello", " the", " ", "é", "😀", "<|endoftext|>", "."])).map("".join)
# The fixtures only give a folder and a tokenizer, which the examples may share.
reusing_fixtures = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def corpus_of(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))

    def corpus_of(content, name="a.txt", *, seed=0, add=(), inherited=(), **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        data, tokens = DataSection(train=str(tmp_path / name), **keys), TokensSection(add=list(add))
        layout = Layout(tokens=tuple(inherited))
        return prepare(data, tokens, tokenizer, seed=seed, position_limit=128, inherited=layout)

    return corpus_of


def learned(*parts):
    return [int(id_) for part in parts for each in part or () for id_ in each.ids[1:][each.learned[1:]]]


def one_pass(tokenizer, text):
    return [*tokenizer(text, split_special_tokens=True).input_ids, tokenizer.eos_token_id]


def as_json_lines(pairs):
    return "".join(
        json.dumps({"prompt": prompt, "completion": completion}) + "\n" for prompt, completion in pairs
    )


def told(corpus, words):
    return next((notice for notice in corpus.notices if words in notice), "")


@reusing_fixtures
@given(st.lists(TEXTS).map("\n".join).filter(str.strip), st.integers(2, 20), st.integers(0, 9))
def test_running_text_is_all_trained_on_but_one_held_out_piece(corpus_of, tokenizer, text, max_length, seed):
    corpus = corpus_of(text, format="text", max_length=max_length, eval_fraction=0.3, seed=seed)
    train, held, whole = learned(corpus.train), learned(corpus.eval), one_pass(tokenizer, text)
    assert any(train[:cut] + held + train[cut:] == whole for cut in range(len(train) + 1))


@reusing_fixtures
@given(st.lists(TEXTS), st.integers(2, 20))
def test_every_line_is_trained_on_held_out_or_counted(corpus_of, tokenizer, lines, max_length):
    lines = [*lines, "hi"]
    corpus = corpus_of("\n".join(lines), format="lines", max_length=max_length, eval_fraction=0.3)
    kept = [line for line in lines if line.strip()]
    expected = [id_ for line in kept for id_ in one_pass(tokenizer, line)]
    assert Counter(learned(corpus.train, corpus.eval)) == Counter(expected)
    assert sum(corpus.dropped.values()) == len(lines) - len(kept)


@reusing_fixtures
@given(st.lists(st.tuples(TEXTS, TEXTS)), st.integers(2, 20))
def test_every_token_of_a_pair_is_used_or_counted(corpus_of, tokenizer, pairs, max_length):
    pairs = [*pairs, ("hi", "there")]
    corpus = corpus_of(as_json_lines(pairs), "a.jsonl", max_length=max_length, eval_fraction=0.3)
    kept = [pair for pair in pairs if pair[1].strip()]
    examples = [*corpus.train, *(corpus.eval or ())]
    expected = [id_ for _, completion in kept for id_ in one_pass(tokenizer, completion)]
    assert Counter(learned(examples)) == Counter(expected)
    assert corpus.dropped.get("rows without a completion", 0) == len(pairs) - len(kept)

    # Each piece after a pair's first repeats one token.
    context = sum(len(each) - each.target_count for each in examples) - (len(examples) - len(kept))
    prompts = sum(len(one_pass(tokenizer, prompt + "\n")) - 1 for prompt, _ in kept)
    assert context + corpus.dropped.get("prompt tokens beyond max_length", 0) == prompts
    assert all(0 < each.target_count < len(each) <= max_length for each in examples)


def test_rows_as_running_text_are_documents_in_one_stream(corpus_of, tokenizer):
    corpus = corpus_of("text\nhello\nthere you\n", "a.csv", format="text")
    assert learned(corpus.train) == one_pass(tokenizer, "hello") + one_pass(tokenizer, "there you")
    assert len(corpus.train) == 1


@pytest.mark.parametrize(("name", "content"), [("a.txt", "hello world"), ("a.csv", "text\nhello world\n")])
def test_data_too_small_to_split_trains_whole(corpus_of, tokenizer, name, content):
    corpus = corpus_of(content, name)
    assert learned(corpus.train) == one_pass(tokenizer, "hello world")
    assert corpus.eval is None and told(corpus, "too small")
    assert (corpus.max_length, corpus.sample_prompts) == (128, ["hello"])


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", ""), ("a.txt", " \n\n"), ("a.csv", ""), ("a.csv", "text\n"), ("a.json", "[]")],
)
def test_empty_data_is_one_clear_error(corpus_of, name, content):
    with pytest.raises(UserError, match=f"{name}: the data is empty"):
        corpus_of(content, name)


def test_max_length_beyond_the_model_is_refused(corpus_of):
    with pytest.raises(UserError, match="2048, but the model's limit is 128"):
        corpus_of("hi", max_length=2048)


def test_rows_that_share_a_prompt_stay_on_one_side(corpus_of):
    rows = as_json_lines((f"{'Qq'[n % 2]}uestion {n // 4}", f"answer {n}") for n in range(80))
    corpus = corpus_of(rows, "a.jsonl")
    train, held = (
        {corpus.template.codec.decode(each.ids[~each.learned]).lower().strip() for each in part}
        for part in (corpus.train, corpus.eval)
    )
    assert (len(corpus.eval), len(held), train & held) == (8, 2, set())
    assert len(corpus.sample_prompts) == 2 and {prompt.lower() for prompt in corpus.sample_prompts} <= held


def test_the_fingerprint_follows_the_examples_and_the_split_only(corpus_of, monkeypatch):
    first = corpus_of(LINES).fingerprint
    assert corpus_of(LINES, seed=1).fingerprint != first
    assert corpus_of(LINES.replace("42", "24")).fingerprint != first
    monkeypatch.setattr(store, "BATCH_TOKENS", 50)
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 500)
    assert corpus_of("text\r\n" + LINES.replace("\n", "\r\n"), "moved.csv").fingerprint == first


@pytest.mark.parametrize("format_", ["text", "lines"])
def test_overlap_with_a_held_out_file_is_found(corpus_of, tmp_path, format_):
    (tmp_path / "copied.txt").write_text(LINES[LINES.index("the quick fox number 37") :])
    (tmp_path / "other.txt").write_text(LINES.replace("fox", "dog"))
    copied = corpus_of(LINES, format=format_, eval=str(tmp_path / "copied.txt"))
    assert copied.overlap and told(copied, "flatters")
    assert corpus_of(LINES, format=format_, eval=str(tmp_path / "other.txt")).overlap == 0


def test_duplicates_are_kept_and_counted(corpus_of):
    corpus = corpus_of("a\nb\na\na\n", eval_fraction=0)
    assert (len(corpus.train), corpus.duplicates) == (4, 2)


def test_tokens_are_recognised_only_when_listed(corpus_of, tokenizer):
    text, end = "<Ann> hi<|endoftext|>you<|endoftext|>", tokenizer.eos_token_id
    plain = corpus_of(text, add=["<Ann>", "[PAD]"])
    assert learned(plain.train).count(end) == 1
    assert told(plain, "<|endoftext|>").endswith(": 2.") and told(plain, "([PAD])").endswith(": 1.")

    listed = corpus_of(text, add=["<|endoftext|>"], inherited=["<Ann>"])
    assert listed.template.layout.tokens == ("<Ann>", "<|endoftext|>")
    assert learned(listed.train) == [*tokenizer(text).input_ids, end]


def test_examples_are_a_sequence(corpus_of, monkeypatch):
    monkeypatch.setattr(store, "BATCH_TOKENS", 100)
    train = corpus_of(LINES).train
    assert train.lengths.tolist() == [len(each) for each in train]
    assert (train.token_count, train.target_count) == (sum(map(len, train)), len(learned(train)))
    assert learned(train[-2:]) == learned([train[-2], train[-1]])


@pytest.fixture
def writes(monkeypatch):
    """The files that the cache writes."""
    paths = []
    monkeypatch.setattr(
        cache, "write_examples", lambda *args: paths.append(args[0]) or store.write_examples(*args)
    )
    return paths


def test_a_second_run_reads_the_cache_and_tells_the_same(corpus_of, writes):
    first, second = (corpus_of(LINES + "\n", max_length=4) for _ in range(2))
    assert len(writes) == 1 and told(first, "split") and first.dropped
    assert (first.fingerprint, first.notices, first.dropped) == (
        second.fingerprint,
        second.notices,
        second.dropped,
    )


def test_an_edit_of_the_same_size_and_time_is_seen(corpus_of, tmp_path):
    first, stat = corpus_of("hello"), (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("jello")
    os.utime(tmp_path / "a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert corpus_of(None).fingerprint != first.fingerprint


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-20])])
def test_a_damaged_entry_is_written_again(corpus_of, writes, suffix, damage):
    expected = learned(corpus_of(LINES).train)
    damage(writes[0].with_suffix(suffix))
    assert learned(corpus_of(LINES).train) == expected and len(writes) == 2


def test_a_failed_run_leaves_no_entry(corpus_of, tmp_path):
    with pytest.raises(UserError, match="line 2"):
        corpus_of('{"text": "a"}\n{', "a.jsonl")
    assert [path.name for path in (tmp_path / "cache").rglob("*.*") if path.suffix != ".lock"] == []


def test_runs_at_once_write_one_entry_and_start_no_process(corpus_of, tmp_path, writes, monkeypatch):
    # Worker processes re-run an unguarded script where they are spawned, as on Windows.
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process started")
    )
    corpus_of("warm the tokenizer up")
    (tmp_path / "a.txt").write_text(LINES)
    with ThreadPoolExecutor(4) as pool:
        fingerprints = set(pool.map(lambda _: corpus_of(None).fingerprint, range(4)))
    assert (len(fingerprints), len(writes)) == (1, 2)


def test_a_cache_that_cannot_be_written_names_the_remedy(corpus_of, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "a.txt"))
    with pytest.raises(UserError, match="set LORAKIT_CACHE"):
        corpus_of("hello")
