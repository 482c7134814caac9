"""The schema that training's answers give, with the jsonschema package as the judge."""

import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakit.data.schema import MAX_SCHEMA_BYTES, SchemaBuilder, read_schema, violation
from lorakit.errors import UserError

KEYS = st.sampled_from(["a", "b", "é", 'q"', "type", "$ref"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def learned(rows, given=None):
    builder = SchemaBuilder()
    for prompt, answer in rows:
        assert builder.add(prompt, answer if isinstance(answer, str) else json.dumps(answer))
    return builder.schema(given)


def word(number):
    return "".join(random.Random(number).choices("abcdefghijklmnopqrstuvwxyz", k=6))


@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=5), VALUES)
def test_the_answers_meet_their_schema_and_others_are_judged_as_jsonschema_does(answers, other):
    schema = learned(("", answer) for answer in answers)
    jsonschema.Draft202012Validator.check_schema(schema)
    judge = jsonschema.Draft202012Validator(schema)
    for answer in answers:
        assert judge.is_valid(answer)
        assert violation(schema, json.dumps(answer)) is None
    for changed in (other, answers[0] | {"a": other}, dict(reversed(answers[0].items()))):
        assert judge.is_valid(changed) == (violation(schema, json.dumps(changed)) is None)


@pytest.mark.parametrize("answer", ["yes", "3", '"a"', '{"a": 1', '{"a": NaN}', "[" * 5000, "{} {}"])
def test_what_is_no_object_or_array_is_not_taken(answer):
    assert not SchemaBuilder().add("", answer)


def test_keys_types_and_order():
    schema = learned([("", {"a": 1, "b": [{"c": None}], "d": True}), ("", {"a": 1.5, "b": [{"c": "x"}]})])
    assert (schema["required"], schema["x-order"]) == (["a", "b"], ["a", "b", "d"])
    assert schema["properties"]["a"] == {"type": "number"}
    assert schema["properties"]["b"]["items"]["properties"]["c"] == {"type": ["null", "string"]}
    assert "x-order" not in learned([("", {"a": 1, "b": 2}), ("", {"b": 1, "a": 2})])
    assert "x-order" not in learned([("", {"a": 1, "b": 2}), ("", {"a": 1, "c": 2})])


def test_only_a_clearly_closed_set_is_an_enum():
    def row(n):
        city = ["paris", "rome"][n % 2]
        answer = {"mood": "ab"[n % 2], "tail": "ab"[n % 2] if n else "c", "day": f"May {n % 2 + 10}"}
        return f"{n} to {city}", answer | {"city": city.title(), "name": word(n)}

    fields = learned(map(row, range(60)))["properties"]
    assert {key: field["enum"] for key, field in fields.items() if "enum" in field} == {"mood": ["a", "b"]}
    assert "enum" not in learned(map(row, range(20)))["properties"]["mood"]


@pytest.mark.parametrize(
    "rows",
    [
        [(f"{n} to {city}", city or "none") for n in range(10) for city in ("paris", "rome", "", "", "")],
        [(f"{n}我要去{city}玩", city) for n in range(20) for city in ("北京", "上海")],
        [(str(n), word(n)) for n in range(10)] * 5,
    ],
    ids=["mostly none", "no spaces", "repeated rows"],
)
def test_a_value_that_training_lacks_is_not_barred(rows):
    schema = learned((prompt, {"value": value}) for prompt, value in rows)
    assert violation(schema, '{"value": "oslo"}') is None


@pytest.mark.parametrize(("count", "kind"), [(5, "number"), (30, "integer")])
def test_a_few_round_numbers_allow_others(count, kind):
    assert learned(("", [n]) for n in range(count))["items"] == {"type": kind}


@pytest.mark.parametrize("count", [20, 1000])
def test_a_map_stays_open(count):
    schema = learned(("", {"stock": {word(n): n, "all": 1}}) for n in range(count))
    assert schema["properties"]["stock"] == {"type": "object", "additionalProperties": {"type": "integer"}}


def test_each_function_keeps_its_own_arguments():
    calls = [{"name": "go", "arguments": {"to": "x"}}, {"name": "wait", "arguments": {"hours": 1}}]
    judge = jsonschema.Draft202012Validator(learned((str(n), call) for n in range(30) for call in calls))
    assert all(map(judge.is_valid, calls))
    assert not judge.is_valid(calls[0] | {"name": "wait"})


def test_a_field_is_copied_only_if_it_always_was_and_often():
    def row(n):
        text = word(n)
        return f"see {text}.", {"word": text, "part": text[1:], "mostly": text if n else "no"}

    fields = learned(map(row, range(40)))["properties"]
    assert [field.get("x-copied") for field in fields.values()] == ["words", "characters", None]
    assert "x-copied" not in json.dumps(learned(map(row, range(1, 10))))


def test_a_given_schema_gains_only_the_annotations_that_hold_wherever_a_part_is_used():
    shared = {"$ref": "#/$defs/text"}
    fields = {"own": {"type": "string"}, "copied": shared, "made": shared}
    mine = {"type": "object", "properties": fields, "$defs": {"text": {"type": "string"}}}
    before = json.dumps(mine)
    schema = learned(((word(n), {"made": "?", "copied": word(n), "own": word(n)}) for n in range(40)), mine)
    assert schema["properties"]["own"] == {"type": "string", "x-copied": "words"}
    assert schema["$defs"] == mine["$defs"]
    assert json.dumps(mine) == before


def test_a_violation_says_where_and_any_order_of_keys_is_none():
    parts = [{"properties": {key: {"type": "integer", "maximum": 5}}, "required": [key]} for key in "ab"]
    assert violation({"allOf": parts}, '{"b": 1, "a": 2}') is None
    assert violation(parts[0], '{"other": [], "a": 2}') is None
    assert violation(parts[0], '{"a": 7}') == 'the schema does not allow `7}` after `{"a": `'
    assert "not JSON" in violation({}, "{'a': 7}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("type: object", "not JSON"),
        ("[]", "must be an object"),
        ('{"name": "an example", "schema": {"type": "object"}}', "no keyword"),
        ('{"type": "strin"}', "strin"),
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ('{"$ref": "other.json"}', "other.json"),
        ('{"$ref": "#/$defs/gone"}', "gone"),
        ('{"$ref": "#"}', "cannot be enforced"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        pytest.param("{}" + " " * MAX_SCHEMA_BYTES, "limit", id="large"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "other.json").write_text("{}")
    if content:
        (tmp_path / "s.json").write_text(content)
    with pytest.raises(UserError, match=rf"s\.json: .*{cause}"):
        read_schema(tmp_path / "s.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "s.json").write_text('{\r\n"const": "é"}', encoding)
    assert read_schema(tmp_path / "s.json") == {"const": "é"}
