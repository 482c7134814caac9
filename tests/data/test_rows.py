"""Rows in the shapes that other tools write, and what is said about the parts that are not learned."""

import csv
import io
import json
import re

import pytest

from lorakit.errors import UserError

U, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
BAD = {"role": "assistant", "content": "B"}
PAIR = "user:Q *assistant:A"


@pytest.fixture
def read(examples, instruct):
    def read(*rows, name="a.jsonl", **keys):
        csv.writer(table := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])
        seen = examples(
            table.getvalue() if name.endswith(".csv") else list(rows), name, model=instruct, **keys
        )
        return seen.rows, seen.told

    return read


def shown(example):
    """Each message as role:content, with a star if it is learned."""
    text = "".join(f"\0{span['text']}" if span["learned"] else span["text"] for span in example["spans"])
    turns = re.findall(r"(?s)<\|go\|>(\w+)\n(\0?)(.*?)<\|stop\|>", text)
    return " ".join(f"{'*' if learned else ''}{role}:{content}" for role, learned, content in turns)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversation": [U, A]}, PAIR),
        ({"dialog": [U, A], "id": 7}, PAIR),
        ({"prompt": "unused", "messages": [U, A]}, PAIR),
        ({"conversations": [{"from": "human", "content": "Q"}, {"from": "chatgpt", "value": "A"}]}, PAIR),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, PAIR),
        ({"messages": json.dumps([U, A])}, PAIR),
        ({"messages": str([U, A])}, PAIR),
        ({"messages": f"[{U}\n {A}]"}, PAIR),
        ({"conversations": [{"messages": [U, A]}]}, PAIR),
        ({"instruction": "", "input": "Q", "output": "A"}, PAIR),
        ({"messages": [U], "answer": "A"}, PAIR),
        ({"prompt": [U, A, U], "completion": [A]}, f"user:Q assistant:A {PAIR}"),
        ({"messages": [U, BAD | {"loss_weight": 0.0}, U, A | {"weight": 1}]}, f"user:Q assistant:B {PAIR}"),
        ({"messages": [U, BAD | {"masked": True}, U, A]}, f"user:Q assistant:B {PAIR}"),
        ({"messages": [U | {"content": [{"type": "text", "value": "Q"}]}, A]}, PAIR),
        ({"messages": [U, A | {"content": "  A\n"}]}, "user:Q *assistant:  A\n"),
        (
            {
                "systemInstruction": {"parts": [{"text": "S"}]},
                "contents": [
                    {"role": "user", "parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"text": "A"}]},
                ],
            },
            f"system:S {PAIR}",
        ),
        ({"instruction": "Q", "input": "", "output": "A", "system": "S"}, f"system:S {PAIR}"),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, f"{PAIR} {PAIR}"),
        ({"instruction": "Q", "input": "C", "output": "A"}, "user:Q\n\nC *assistant:A"),
        ({"context": "C", "question": "Q", "answer": "A"}, "user:C\n\nQ *assistant:A"),
        ({"prompt": "Q", "target": "A"}, PAIR),
        ({"prompt": "Q", "completion": json.dumps(A)}, f"user:Q *assistant:{json.dumps(A)}"),
    ],
)
def test_shapes(read, row, expected):
    [record], _ = read(row)
    assert (shown(record), record.get("rejected")) == (expected, None)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [U], "chosen": [A], "rejected": [BAD]},
        {"chosen": [U, A], "rejected": [U, BAD]},
        {"prompt": "Q", "chosen": [U, A], "rejected": [U, BAD], "messages": [U, A], "score_chosen": 8},
        {"conversations": [U], "chosen": A, "rejected": BAD},
        {"messages": [U, A], "rejected_response": "B"},
        {"input": {"messages": [U]}, "preferred_output": [A], "non_preferred_output": [BAD]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"chosen": "Q A", "rejected": "Q B"},
    ],
)
def test_preference_rows_are_two_conversations(read, row):
    [record], _ = read(row)
    assert (shown(record), shown(record["rejected"])) == (PAIR, "user:Q *assistant:B")


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"role": "assistant", "function_call": {"name": "f", "arguments": {"n": 2}}},
            {"role": "function", "content": "R"},
        ],
        [
            {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 2}}'},
            {"from": "observation", "value": "R"},
        ],
        [
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"n": 2}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": "R"}}]},
        ],
        [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"n": 2}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "R"}]},
        ],
    ],
)
def test_tool_calls_come_out_in_one_shape_with_their_numbers(read, turns):
    [record], _ = read({"messages": [U, *turns, A], "tools": '[{"name": "f"}]'})
    assert shown(record) == (
        'system:<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools> user:Q '
        '*assistant:<tool_call>\n{"name": "f", "arguments": {"n": 2}}\n</tool_call> tool:R *assistant:A'
    )


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("请问几点开门？", "早上九点。", "早上不开。"), ("2+2=", "4", "5"), ("请问几点", "开门", "关门")],
)
def test_an_implied_prompt_needs_no_space(read, prompt, chosen, rejected):
    [record], _ = read({"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert shown(record) == f"user:{prompt} *assistant:{chosen}"


def test_whatever_is_not_learned_is_named(read):
    with_image = U | {"content": [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Q"}]}
    records, told = read(
        {"messages": [with_image, A | {"mood": "calm"}], "label": True, "source": "web"},
        {"messages": [U, BAD], "label": False},
        {"messages": [U, 7]},
        {"messages": [U, A], "late": 1},
    )
    assert list(map(shown, records)) == [PAIR, PAIR]
    facts = "'source'", "'late'", "mood", "media in messages: 1", "'label' marks as bad answers: 1", "line 3"
    assert [fact for fact in facts if fact not in told] == []


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"question": "Q", "answer": "A", "score": "1"}, "score"),
        ({"question": "Q", "answer": "A", "solution": "B"}, "solution"),
        ({"question": "Q", "answer": "A", "label": "rude"}, "label"),
        ({"messages": json.dumps([U, A]), "rating": "2"}, "rating"),
    ],
)
def test_a_guess_does_not_leave_out_an_answer_or_a_verdict(read, row, column):
    with pytest.raises(UserError, match=f"'{column}' looks like the answer or a verdict"):
        read(row, name="a.csv")
    records, told = read(row, name="a.csv", unused_columns=[column])
    assert len(records) == 1 and f"'{column}'" in told.partition("not used")[2]


def test_templates_take_any_column_and_values_stay_text(read):
    row = {
        "Any name": "{{ 6 * 7 }}",
        "order": {"items": [{"n": 2}, {"n": 3}], "note": None},
        "Tags": ["é"],
        "id": 1,
    }
    [record], told = read(
        row,
        system="Shop {{ id + 1 }}.",
        prompt_template='{{ row["Any name"] }}{{ order.note }}{% if absent %}!{% endif %}',
        completion_template="{{ order.items | sum('n') }} {{ tags }}",
    )
    assert shown(record) == 'system:Shop 2. user:{{ 6 * 7 }} *assistant:5 ["é"]' and "not used" not in told


def test_templates_can_loop_format_and_filter(read):
    source = (
        "{% for key, value in row.items() if key != 'b' %}{{ key | upper }}={{ value }} {% endfor %}"
        "{% set parts = b.split(',') %}{{ parts | map('trim') | join('+') | replace('x', 'z') }} "
        "{{ '%.2f' | format(a) }} {{ '{:>3}'.format(a) }} {{ (a / 3) | round(1) }} {{ a % 2 }} {{ b[:1] }}"
    )
    [record], _ = read(
        {"a": 5, "b": "x, y"}, prompt_template=source, completion_template="{{ {'a': a} | tojson }}"
    )
    assert shown(record) == 'user:A=5 z+y 5.00   5 1.7 1 x *assistant:{"a": 5}'


def test_a_whole_row_is_written_in_its_own_order(read):
    row = dict.fromkeys("qwertyuiop", "A")
    [record], _ = read(row, prompt_template="{{ row | join }}", completion_template="{{ q }}")
    assert shown(record) == "user:qwertyuiop *assistant:A"


def test_a_completion_template_can_filter(read):
    rows = [{"q": "Q", "a": "A", "score": 5}, {"q": "Q", "a": "B", "score": 1}]
    [record], told = read(*rows, prompt_column="q", completion_template="{{ a if score > 3 }}")
    assert shown(record) == PAIR and "without a completion: 1" in told


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ bdoy }}", r"line 1: .*'bdoy'.*The columns are 'body', 'label'"),
        ("{body}", "uses no column"),
        ("{{ body ", "not valid Jinja"),
        ("{{ body.__class__.__mro__ }}", "unsafe"),
        ("{{ body * 10 ** 12 }}", "only numbers"),
        ("{% for i in range(99999) %}{{ body | center(999) }}{% endfor %}", "limit"),
        ("{% for i in range(9999) %}{% for k in range(9999) %}{% endfor %}{% endfor %}{{ body }}", "limit"),
        ("{{ body | center(1500000000) }}", "limit"),
        ("{{ body }}{{ 'a'.ljust(1500000000) }}", "limit"),
        ("{{ '%1500000000s' % body }}", "limit"),
        ("{{ '{:{}}'.format(body, 1500000000) }}", "limit"),
        ("{{ range(99999) | map('string') | join(body | center(99999)) }}", "limit"),
        ("{{ [body] | map('center', 1500000000) | list }}", "limit"),
        ("{% set a = body %}" + "{% set a = a ~ a %}" * 40, "limit"),
        ("{% set a = body %}" + "{% set a = [a, a] %}" * 40, "limit"),
        ("{% set a = body | length + 9 %}" + "{% set a = a * a %}" * 40, "only numbers"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_template_is_explained(read, source, message):
    with pytest.raises(UserError, match=message):
        read({"body": "Q", "label": "A"}, prompt_template=source, completion_template="{{ label }}")


def test_the_first_conversation_may_be_empty(read):
    records, said = read({"messages": []}, {"messages": [U, A]})
    assert list(map(shown, records)) == [PAIR] and "line 1" in said


def test_prompts_are_not_learned_alone_beside_what_may_be_their_answers(read):
    with pytest.raises(UserError, match="gpt4_response"):
        read({"prompt": "Q"}, {"prompt": "Q", "gpt4_response": "A"})
