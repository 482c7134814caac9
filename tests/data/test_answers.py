"""Which answers a model is held to: found in the training rows, and never guessed where they are open."""

import json
import random
from pathlib import Path

import pytest

import lorakit
from lorakit.errors import UserError
from tests.data.test_jinja_template import TEMPLATES


def word(n):
    return "".join(chr(ord("a") + int(digit)) for digit in str(n))


def pairs(answers, prompts=None):
    prompts = prompts or [f"about {word(n).upper()}?" for n in range(len(answers))]
    return [{"prompt": prompt, "completion": answer} for prompt, answer in zip(prompts, answers, strict=True)]


def chat(*contents, **last):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return {"messages": [*turns[:-1], turns[-1] | last]}


@pytest.fixture
def found(write, tiny):
    def found(rows, **data):
        return lorakit.preview(write(rows), model={"name": tiny}, data={"eval_fraction": 0} | data)

    return found


TERMS = [(random.Random(n).randrange(20), random.Random(-n - 999).randrange(20)) for n in range(900)]
NAMES = [f"Q{word(n % 30)}x" for n in range(300)]
GREETINGS = [f"{n}: I am {name}" for n, name in enumerate(NAMES)]
COLOURS = [f"shade {word(n)} x" for n in range(20)]
CASES = {
    "rare labels": (
        pairs([f"kind of {n % 1500}" for n in range(4500)] + ["odd", "rare"]),
        "one of 1,502 labels",
    ),
    "numbers": (pairs([n % 77 for n in range(300)]), "one of 77 labels"),
    "listed choices": (
        pairs(COLOURS * 3, [f"{word(n)}: {', '.join(COLOURS)}?" for n in range(60)]),
        "one of 20 labels",
    ),
    "all differ": (pairs([word(n) for n in range(40)]), "free text, up to 100 tokens, greedy"),
    "repeated rows": (pairs([word(n) for n in range(20)]) * 5, "free text"),
    "a long tail": (pairs(["yes", "no"] * 80 + [f"it is {n}" for n in range(40)]), "free text"),
    "sums": (pairs([a + b for a, b in TERMS], [f"{a} + {b}" for a, b in TERMS]), "free text"),
    "copied names": (pairs(NAMES, GREETINGS), "free text"),
    "a few copied names": (pairs(NAMES[:8] * 9, [f"{n}: I am {NAMES[n % 8]}" for n in range(72)]), "free"),
    "names among nones": (
        pairs(["none"] * 200 + NAMES, [*map(word, range(200)), *GREETINGS]),
        "free text",
    ),
    "poems": (
        pairs([f"oh {n}" for n in range(30)], ["Write a poem"] * 30),
        "free text, up to 100 tokens, sampled",
    ),
    "few JSON": (pairs(['{"a": 1}', '{"a": 2}'] * 10), "JSON"),
    "reasoning": (pairs(["<think>so</think>yes", "<think>so</think>no"] * 10), "free text"),
    "turns": ([chat(word(n), "yes", "sure?", "no" if n % 2 else "yes") for n in range(20)], "free text"),
    "rivals": (
        [{"prompt": word(n), "chosen": "ab"[n % 2], "rejected": "c"} for n in range(20)],
        "free text, up to 100 tokens, greedy",
    ),
    "lines": ([{"text": text} for text in ["yes", "no"] * 10], "free text, up to 100 tokens, sampled"),
}


@pytest.mark.parametrize(("rows", "expected"), CASES.values(), ids=CASES)
def test_the_kind_is_found(found, rows, expected):
    assert found(rows).answers.startswith(expected)


def test_held_out_labels_are_not_learned_from_but_named(found, write):
    result = found(pairs(["yes", "no"] * 10), eval=write(pairs(["maybe", "no"], ["x", "y"]), "eval.jsonl"))
    assert result.answers == "one of 2 labels"
    assert any(notice.endswith("never given ('maybe'): 1.") for notice in result.notices)


def test_the_length_leaves_room_within_the_context(found):
    assert "up to 122 tokens" in found(pairs(["§" * 40, "b"])).answers  # Two tokens each, and the end.
    assert "up to 127 tokens" in found(pairs(["§" * 400, "b"])).answers


def test_the_empty_think_block_is_learned_only_beside_reasoning(examples, with_template):
    model = with_template()
    Path(model, "chat_template.jinja").write_text(TEMPLATES["thinker"].replace("<|turn|>", "<|go|>"))
    assert examples([chat("a", "b")], model=model).learned == "b<|stop|>"
    rows = [chat("a", "b"), chat("c", "d", reasoning_content="hm")]
    assert examples(rows, model=model).learned == "<think></think>b<|stop|><think>hm</think>d<|stop|>"


def test_the_key_wins(found):
    assert found(pairs(["a", "b", "c"]), answers="labels").answers == "one of 3 labels"
    assert found(pairs(["a", "b"] * 10), answers="text").answers.startswith("free text")


@pytest.mark.parametrize(
    ("rows", "asked", "message"),
    [
        (pairs(["[1]", "[2]", "3"]), "json", "line 3: the answer is no JSON object"),
        (pairs(["a", "b" * 201]), "labels", "line 2: the answer is too long for a label"),
        ([chat("a", "b"), chat("c", "d", reasoning_content="hm")], "labels", "line 2: .* without reasoning"),
        ([{"text": "a"}], "labels", "read as lines, which has no answers"),
    ],
)
def test_a_kind_that_the_rows_contradict_is_refused(found, rows, asked, message):
    with pytest.raises(UserError, match=message):
        found(rows, answers=asked)


def test_rows_are_held_to_the_schema_as_it_is_now(found, write):
    rows = pairs(['{"a": 1}', '{"a": "two"}'])
    schema = write(json.dumps({"type": "object"}), "schema.json")
    assert found(rows, schema=schema).answers.startswith("JSON")
    schema.write_text(json.dumps({"type": "object", "properties": {"a": {"type": "integer"}}}))
    with pytest.raises(UserError, match=r"line 2: the answer does not meet data\.schema"):
        found(rows, schema=schema)
