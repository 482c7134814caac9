"""A constraint bars nothing that training wrote, and whatever a random model writes under it is valid."""

import json
import logging
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from lorakit.data.answers import AnswerConfig
from lorakit.data.records import Conversation, Message, Prompt
from lorakit.data.schema import respelled
from lorakit.data.template import TemplateConfig, template_for
from lorakit.data.tokenizer import add_tokens
from lorakit.errors import UserError
from lorakit.inference.constraints import json_constraints
from lorakit.inference.generate import Answerer
from lorakit.inference.request import GenerationConfig, Request
from lorakit.inference.tools import ToolCalls, constraints_for_tools
from tests.data.test_jinja_template import chat_template
from tests.data.test_jinja_template import template as with_trait
from tests.data.test_schema import learned, word
from tests.models import lora_model

PLACES = [
    "São Paulo",
    'the "Rex"',
    "a\\b/c",
    "東京",
    "🙂 land",
    "<PLACE>",
    "'90s",
    "x\ny",
    "<|endoftext|>",
    "4",
]
STYLES = {
    "plain": lambda answer: json.dumps(answer, ensure_ascii=False),
    "ascii": json.dumps,
    "compact": lambda answer: json.dumps(answer, separators=(",", ":"), ensure_ascii=False),
    "indented": lambda answer: f" {json.dumps(answer, indent=2)}\n",
    "php": lambda answer: json.dumps(answer).replace("/", "\\/"),
}


def rows(style="plain"):
    for n in range(60):
        place, who = PLACES[n // 2 % 10], word(n)
        found = [("to", place), ("für", [who] * (n % 3)), ("hours", [1, -2.5e-7, None][n % 3])]
        arguments = dict(found[n % 3 :] + found[: n % 3]) if n % 2 else {"note": f"{who}! {place}"}
        yield (
            f"send {who} to {place}.",
            STYLES[style]({"name": "go" if n % 2 else "say", "arguments": arguments}),
        )


def pairs_template(tokenizer):
    add_tokens(tokenizer, ["<PLACE>"])
    return template_for(tokenizer, TemplateConfig("pairs", tokens=("<PLACE>",)))


def merging_tokenizer(folder):
    """Its tokens span quotes, brackets and spaces, as those of real models do."""
    texts = [answer for style in STYLES for _, answer in rows(style)]
    return AutoTokenizer.from_pretrained(folder).train_new_from_iterator(texts, 600, show_progress=False)


@pytest.fixture(scope="module")
def templates(tokenizer_folder, tiny_llama):
    return {
        "bytes": pairs_template(merging_tokenizer(tokenizer_folder)),
        "pieces": pairs_template(AutoTokenizer.from_pretrained(tiny_llama)),
        **{trait: with_trait(trait) for trait in ("thinker", "two-ends", "trimming")},
    }


def accepts(constraint, ids):
    while ids:
        step = list(constraint.forced()) or ids[:1]
        if step != ids[: len(step)] or step[0] not in constraint.allowed():
            return False
        for token in step:
            constraint.push(token)
        ids = ids[len(step) :]
    return True


def at_random(template, constraint, seed, budget=60):
    """The text, if each token is drawn by chance. Short tokens are likelier, so that strings end."""
    random = np.random.default_rng(seed)
    request = Request([0], GenerationConfig(budget, 1.0, seed=seed), template.stop_ids, constraint)
    request.start(10_000)
    size = len(template.tokenizer.pretrained)
    logits = np.zeros(size + 64, np.float32)  # Models have more rows than tokens.
    logits[[ids[-1] for ids in template.tokenizer.encode(['a"', "a,"])]] = 3
    while not request.finish_reason:
        request.choose(logits + random.normal(size=len(logits)).astype(np.float32))
    assert not set(request.ids) & {*template.stop_ids, *range(size, size + 64)}
    return template.decode_continuation("", [*request.ids, *constraint.ending()])


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", ["bytes", "pieces", "thinker", "two-ends", "trimming"])
def test_every_training_answer_can_be_written_in_its_own_tokens(templates, kind, style):
    template, schema = templates[kind], learned(rows(style))
    assert "x-copied" in json.dumps(schema)
    constraint_for = json_constraints(schema, template)
    for prompt, answer in list(rows(style))[:20]:
        assert accepts(constraint_for(Prompt(prompt, [])), template.answer_ids([answer])[0]), answer


@pytest.mark.parametrize("style", ["plain", "ascii", "compact", "indented"])
def test_an_answer_in_another_spelling_is_respelled_as_in_training(style):
    schema, answers = learned(rows(style)), [answer for _, answer in rows(style)]
    for answer in answers:
        other = json.dumps(dict(reversed(json.loads(answer).items())), indent=1)
        assert respelled(other, schema, like=answer) == answer
        assert json.loads(respelled(other, schema, like=answers[0])) == json.loads(answer)
    assert respelled("{no", schema, like=answers[0]) == "{no"


def test_the_order_of_training_wins_over_that_of_a_given_schema(templates):
    template, fields = templates["bytes"], {"a": {"type": "integer"}, "b": {"type": "integer"}}
    answer = '{"b": 1, "a": 2, "unlisted": 3}'
    for given in ({"properties": fields}, {"properties": fields, "minProperties": 1, "required": ["a", "b"]}):
        constraint = json_constraints(learned([("", answer)], given), template)(Prompt("", []))
        assert accepts(constraint, template.answer_ids([answer])[0])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("style", ["plain", "indented"])
def test_copied_fields_are_whole_words_of_the_prompt(templates, kind, style):
    schema, text = learned(rows(style)), 'née "Rex" <|endoftext|>'
    constraint_for = json_constraints(schema, templates[kind])
    places = set()
    for seed in range(16):
        written = at_random(templates[kind], constraint_for(Prompt(text, [])), seed)
        jsonschema.validate(answer := json.loads(written, object_pairs_hook=without_repeats), schema)
        places.add(answer["arguments"].get("to", "née"))
    assert len(places) > 2
    for place in places:
        assert place
        assert place in text
        assert all(
            part in place for part in ("née", "Rex", "endoftext") if set(part) & set(place) - set("enx")
        )


@pytest.mark.parametrize(
    "text", ["", " ", "\n", "\x7f\x00\ufdd0", "e\u0301", "a b " * 4_900, "ab" * 100_000], ids=len
)
def test_any_prompt_gets_a_valid_answer(templates, text):
    schema = learned((word(n), {"name": word(n)}) for n in range(30))
    constraint = json_constraints(schema, templates["bytes"])(Prompt(text, []))
    jsonschema.validate(json.loads(at_random(templates["bytes"], constraint, 0)), schema)


def test_a_span_may_come_from_the_prompt_template(tokenizer):
    config = TemplateConfig("pairs", row_keys={"prompt_template": "Ann asks: {{ text }}"})
    template, schema = template_for(tokenizer, config), learned((word(n), [word(n)]) for n in range(30))
    constraint_for, [prompt] = json_constraints(schema, template), template.prompts(["why"])
    written = template.answer_ids(['["Ann", "why"]', '["who"]'])
    assert [accepts(constraint_for(prompt), ids) for ids in written] == [True, False]


def closed(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["kids"],
}
SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "string"},
    TREE,
    closed(
        a={"type": "integer", "minimum": 3, "maximum": 40}, b={"type": "number"}, c={"enum": [1, "x", None]}
    ),
    closed(a={"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"}, b={"type": "string", "format": "date"}),
    closed(a={"type": "string", "minLength": 2, "maxLength": 5}, b={"type": "string", "format": "email"}),
    closed(
        a={"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, b={"maxItems": 0}
    ),
    closed(a={"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]})
    | {"$defs": {"a": closed(b={"const": "é"})}},
    closed(
        a={"type": "array", "prefixItems": [{"$ref": "#/properties/b"}], "items": False}, b={"type": "null"}
    ),
    closed(a={"type": "null"}) | {"additionalProperties": {"type": "integer"}},
    {"type": "object", "allOf": [{"required": ["a"]}, {"properties": {"a": {"type": "integer"}}}]},
    {"oneOf": [closed(kind={"const": "a"}), closed(kind={"const": "b"}, size={"type": "integer"})]},
    *(
        pytest.param(closed(**{f"k{n}": {"type": "null"} for n in range(count)}), marks=pytest.mark.slow)
        for count in (64, 70)
    ),
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_is_written_meets_the_schema_even_if_it_is_cut(templates, schema):
    for kind in ("bytes", "pieces"):
        constraint_for = json_constraints(schema, templates[kind])
        for seed, budget in enumerate([1, 4, 15, 60]):
            text = at_random(templates[kind], constraint_for(Prompt("", [])), seed, budget)
            jsonschema.validate(json.loads(text), schema)
            assert "\ufffd" not in text


def test_white_space_cannot_run_on_and_no_key_comes_twice(templates):
    template, schema = templates["bytes"], {"properties": {"a": {}, "b": {}}}
    texts = ['{\n  "b": 1,\n  "a":2 }', '{"a": 1, "a": 1}', '{\n\n"a": 1}', '{"a":  1}', "{} "]
    constraint_for = json_constraints(schema, template)
    results = [accepts(constraint_for(Prompt("", [])), ids) for ids in template.answer_ids(texts)]
    assert results == [True, False, False, False, False]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_a_random_model_answers_with_valid_json(tiny, tokenizer, settings):
    template, schema = template_for(tokenizer, TemplateConfig("pairs")), learned(rows())
    answerer = Answerer(lora_model(tiny), template, AnswerConfig("json", schema=schema))
    prompts, config = template.prompts(["the lazy dog", "hello"]), GenerationConfig(50, **settings)
    cut = answerer.answer(prompts, replace(config, max_new_tokens=20))
    assert all(reply.is_cut for reply in cut)
    for reply in [*cut, *answerer.answer(prompts, config)]:
        jsonschema.validate(json.loads(reply.text), schema)


# Tool calls

PARAMETERS = {"go": closed(to={"type": "string"}, hours={"type": "integer"}), "go_on": TREE, "stop": closed()}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()]
CALLS = [
    {"name": "go", "arguments": {"hours": 2, "to": "é </tool_call><tool_call>"}},
    {"name": "go_on", "arguments": {"kids": [{"kids": []}]}},
]


def for_calls(body):
    return "{{ m.content }}{% for c in m.tool_calls or [] %}" + body + "{% endfor %}"


NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
LAYOUTS = {
    "ours": "{{ m.content }}",
    "added tags": for_calls(
        '{{ "\\n" if m.content or not loop.first }}'
        f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>'
    ),
    "special tag": for_calls(
        f'{{{{ "[CALLS][" if loop.first else ", " }}}}{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
        '{{ "]" if loop.last }}'
    ),
    "bare": for_calls(
        f'{{{{ raise_exception("one") if not loop.first }}}}{{"name": "{NAME}", "parameters": {ARGUMENTS}}}'
    ),
}


def with_layout(folder, body):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|turn|>", "<|stop|>", "[CALLS]"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"] if "<tool_call>" in body else [])
    tokenizer.chat_template = chat_template(body)
    return template_for(tokenizer, TemplateConfig("chat", turns="rendered"))


@pytest.fixture(scope="module", params=LAYOUTS)
def caller(request, tokenizer_folder):
    template = with_layout(tokenizer_folder, LAYOUTS[request.param])
    template.is_bare = request.param == "bare"
    return template


def trained_on(template, content, calls):
    extras = {"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else None
    turns = [Message("user", "?", False), Message("assistant", content, extras=extras)]
    [example] = template.encode([Conversation(turns)])
    return example["input_ids"][example["loss_mask"]].tolist()


def test_calls_are_written_parsed_and_streamed_as_the_template_has_them(caller):
    tools = ToolCalls(caller, TOOLS)
    answers = [("a < b {", []), ("", CALLS[:1]), *([] if caller.is_bare else [("Sure.", CALLS)])]
    for content, calls in answers:
        ids = trained_on(caller, content, calls)
        assert accepts(tools.constraint(), ids)
        text = caller.decode_continuation("", ids[:-1])
        assert tools.parse(text) == (content, calls)
        shown = [tools.content(text[:end]) for end in range(len(text) + 1)]
        assert all(map(str.startswith, [*shown[1:], content], shown))
        assert shown[-1] == content


def test_a_call_that_was_opened_must_fit_a_tool(caller):
    def is_allowed(calls, choice="auto", **options):
        return accepts(
            ToolCalls(caller, TOOLS, choice, **options).constraint(), trained_on(caller, "", calls)
        )

    assert not is_allowed([{"name": "fly", "arguments": {}}])
    assert not is_allowed([{"name": "go", "arguments": {"to": "x"}}])
    assert not is_allowed(CALLS[:1], {"type": "function", "function": {"name": "stop"}})
    assert caller.is_bare or not is_allowed(CALLS, parallel=False)
    assert ToolCalls(caller, TOOLS, "none").constraint() is None


def test_a_required_call_is_valid(caller):
    tools = ToolCalls(caller, TOOLS, "required")
    for seed in range(8):
        content, calls = tools.parse(at_random(caller, tools.constraint(), seed))
        assert calls
        assert not content
        for call in calls:
            jsonschema.validate(call["arguments"], PARAMETERS[call["name"]])


def test_an_answer_that_is_a_call_is_held_to_the_offered_tools(templates):
    template, answers = templates["bytes"], AnswerConfig("json", schema=learned(rows("compact")))
    tools = ToolCalls(template, TOOLS[:1], "auto", answers)
    for seed in range(4):
        text = at_random(template, tools.constraint(Prompt("up north", [])), seed)
        content, [call] = tools.parse(text)
        assert (content, tools.content(text[:9]), text[:25]) == ("", "", '{"name":"go","arguments":')
        jsonschema.validate(call, closed(name={"const": "go"}, arguments=PARAMETERS["go"]))
        assert call["arguments"]["to"] in ("up", "north", "up north")


def test_what_cannot_be_enforced_is_refused(templates, tokenizer_folder):
    in_xml = for_calls(
        "<f={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}{{ v }}{% endfor %}"
    )
    odd = [{"function": {"name": "f", "parameters": {"type": "dict"}}}]
    for template, tools, choice, cause in [
        (with_layout(tokenizer_folder, in_xml), TOOLS, "auto", "does not write tool calls as JSON"),
        (templates["bytes"], TOOLS, "auto", "cannot use tools"),
        (templates["thinker"], TOOLS, "fly", "not among the tools"),
        (templates["thinker"], ["f"], "auto", "must look like"),
        (templates["thinker"], odd, "auto", "tool 'f'.*dict"),
    ]:
        with pytest.raises(UserError, match=cause):
            ToolCalls(template, tools, choice)


def test_the_calls_of_a_row_are_held_to_its_tools(caller, caplog):
    constraint_for, ids = constraints_for_tools(caller), trained_on(caller, "", CALLS[:1])
    assert [accepts(constraint_for(Prompt("", [], tools)), ids) for tools in (TOOLS, TOOLS[1:])] == [
        True,
        False,
    ]
    with caplog.at_level(logging.WARNING, "lorakit"):
        assert not any(constraint_for(Prompt("", [], tools)) for tools in (None, ["f"], ["g"]))
    assert caplog.text.count("not held to their tools") == 1
