"""Text, lines and pairs: every token is trained on, held out or counted."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lorakit
from lorakit.data import tokenizer as tokenizing
from lorakit.errors import UserError

LINES = "".join(f"the quick fox number {n}\n" for n in range(100))
TEXTS = st.lists(st.sampled_from(["hello", " the", " ", "é", "😀", "<|endoftext|>", "."])).map("".join)
# The fixtures only give a folder and a tokenizer, which the examples may share.
reusing_fixtures = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def targets(seen):
    assert all(not row["loss_mask"][0] and any(row["loss_mask"]) for row in seen.rows)
    return [
        id_
        for row in seen.rows
        for id_, train in zip(row["input_ids"], row["loss_mask"], strict=True)
        if train
    ]


def one_pass(tokenizer, text):
    return [*tokenizer(text, split_special_tokens=True).input_ids, tokenizer.eos_token_id]


@reusing_fixtures
@given(st.lists(TEXTS).map("\n".join).filter(str.strip), st.integers(2, 20), st.sampled_from([0, 0.3]))
def test_running_text_is_all_trained_on_but_one_held_out_piece(
    examples, tokenizer, text, max_length, fraction
):
    seen = examples(text, "a.txt", format="text", max_length=max_length, eval_fraction=fraction)
    train, whole = targets(seen), one_pass(tokenizer, text)
    held = len(whole) - len(train)
    assert any(whole[:cut] + whole[cut + held :] == train for cut in range(len(train) + 1))
    assert bool(held) == ("in one piece" in seen.told) and max(map(len, seen.ids)) <= max_length


@reusing_fixtures
@given(st.lists(TEXTS), st.integers(2, 20))
def test_every_line_is_trained_on_or_counted(examples, tokenizer, lines, max_length):
    seen = examples("\n".join([*lines, "hi"]), "a.txt", format="lines", max_length=max_length)
    kept = [line for line in [*lines, "hi"] if line.strip()]
    assert targets(seen) == [id_ for line in kept for id_ in one_pass(tokenizer, line)]
    assert sum(seen.dropped.values()) == len(lines) + 1 - len(kept) and max(map(len, seen.ids)) <= max_length


@reusing_fixtures
@given(st.lists(st.tuples(TEXTS, TEXTS)), st.integers(2, 20))
def test_every_token_of_a_pair_is_used_or_counted(examples, tokenizer, pairs, max_length):
    pairs = [*pairs, ("hi", "an answer that is far too long to be a label")]
    seen = examples(
        [{"prompt": prompt, "completion": answer} for prompt, answer in pairs], max_length=max_length
    )
    kept = [pair for pair in pairs if pair[1].strip()]
    assert targets(seen) == [id_ for _, completion in kept for id_ in one_pass(tokenizer, completion)]
    assert seen.dropped.get("rows without a completion", 0) == len(pairs) - len(kept)
    is_cut = any(len(one_pass(tokenizer, prompt + "\n")) - 1 >= max_length for prompt, _ in kept)
    assert "prompt tokens beyond max_length" in seen.dropped or not is_cut
    assert max(map(len, seen.ids)) <= max_length


def test_rows_as_running_text_are_documents_in_one_stream(examples):
    seen = examples("text\nhello\nthere you\n", "a.csv", format="text")
    assert seen.texts == ["<|endoftext|>hello<|endoftext|>there you<|endoftext|>"]


@pytest.mark.parametrize(("name", "content"), [("a.txt", "hello world"), ("a.csv", "text\nhello world\n")])
def test_data_too_small_to_split_trains_whole(examples, name, content):
    seen = examples(content, name, eval_fraction=0.1)
    assert seen.learned == "hello world<|endoftext|>" and "too small" in seen.told


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", ""), ("a.txt", " \n\n"), ("a.csv", ""), ("a.csv", "text\n"), ("a.json", "[]")],
)
def test_empty_data_is_one_clear_error(examples, name, content):
    with pytest.raises(UserError, match=f"{name}: the data is empty"):
        examples(content, name)


def test_max_length_beyond_the_model_is_refused(examples):
    with pytest.raises(UserError, match="2048, but the model's limit is 128"):
        examples("hi", "a.txt", max_length=2048)


def test_rows_that_share_a_prompt_stay_on_one_side_and_the_seed_chooses(examples):
    rows = [{"prompt": f"{'Qq'[n % 2]}uestion {n // 4}", "completion": f"answer {n}"} for n in range(80)]
    first, second = (examples(rows, eval_fraction=0.1, train={"seed": seed}) for seed in (0, 1))
    assert list(Counter(text.lower().partition("\n")[0] for text in first.texts).values()) == [4] * 18
    assert first.rows != second.rows


def test_the_examples_depend_on_the_content_alone(examples, monkeypatch):
    first = examples(LINES, "a.txt", eval_fraction=0.1)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 500)
    assert (
        examples("text\r\n" + LINES.replace("\n", "\r\n"), "moved.csv", eval_fraction=0.1).rows == first.rows
    )


def test_every_copied_block_is_left_out_however_it_is_cut(write, tiny):
    copied = write(LINES[LINES.index("fox number 37") :], "copied.txt")
    data = {"format": "text", "max_length": 64, "eval": copied}
    result = lorakit.preview(write(LINES, "a.txt"), model={"name": tiny}, data=data)
    assert result.overlap > 5 and result.eval_examples == 0


def test_a_prompt_that_every_row_has_leaves_the_held_out_answers_in(tiny):
    rows = [{"prompt": "Write a poem.", "completion": f"poem {n}"} for n in range(25)]
    result = lorakit.preview(rows[:20], model={"name": tiny}, data={"eval": rows[19:]})
    assert (result.eval_examples, result.overlap) == (5, 1)


@pytest.mark.parametrize("format_", ["text", "lines"])
def test_what_a_held_out_file_shares_with_training_is_left_out(examples, write, format_):
    copied = write(LINES[LINES.index("the quick fox number 37") :], "copied.txt")
    [reason] = examples(LINES, "a.txt", format=format_, eval=copied).dropped
    assert "also in the training data" in reason
    assert not examples(
        LINES, "a.txt", format=format_, eval=write(LINES.replace("fox", "dog"), "b.txt")
    ).dropped


def test_duplicates_are_kept_and_counted(examples):
    seen = examples("a\nb\na\na\n", "a.txt")
    assert len(seen.rows) == 4 and "repeat an earlier one, and were kept: 2" in seen.told


def test_tokens_are_recognised_only_when_listed(examples, tokenizer):
    text, end = "<Ann> hi<|endoftext|>you<|endoftext|>", tokenizer.eos_token_id
    seen = examples(text, "a.txt", add=["<Ann>", "[PAD]"])
    assert targets(seen).count(end) == 1 and targets(seen)[0] == len(tokenizer)
    assert "to change that): 2." in seen.told and "([PAD]): 1." in seen.told
    listed = examples(f"<|endoftext|>{text}", "a.txt", format="lines", add=["<|endoftext|>"])
    assert listed.ids == [[end, *tokenizer(text).input_ids]]


def test_many_notices_are_grouped_by_kind_and_hide_no_guess(write, tiny, tmp_path):
    for n in range(20):
        write("text;n\nhello;1\n", f"{n}.csv")
    write("text|n\nhello|1\n", "odd.csv")
    told = "\n".join(lorakit.preview(tmp_path, model={"name": tiny}).notices)
    assert told.count("split at ';'") == 1 and "19 more files" in told
    assert "odd.csv: cells are split at '|'" in told and "Format: lines" in told
