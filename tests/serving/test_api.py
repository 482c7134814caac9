"""What OpenAI's own client gets."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import lorakit
from lorakit.inference.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def chat(served):
    def ask(model="talker", text="hello", **options):
        return served.client.chat.completions.create(model=model, **{"messages": [user(text)]} | options)

    return ask


@pytest.fixture
def prompts(monkeypatch, served):
    """Returns the last prompt that a model got, as text."""
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: (seen.append(request), add(engine, request)))
    return lambda folder: lorakit.load(folder)[1].decode(seen[-1].prompt)


def joined(chunks, field="content"):
    return "".join(getattr(c.delta, field, None) or "" for chunk in chunks for c in chunk.choices)


def test_the_models_are_named_by_their_folders_and_share_their_base(served, tiny):
    base = Path(tiny).name
    parents = {model.id: model.parent for model in served.client.models.list()}
    assert parents == {"sorter": base, "poet": base, "talker": None, base: None}
    assert served.client.models.retrieve("poet").id == "poet"

    def first_layer(name):
        parameters = served.server.models[name].engine.model.named_parameters()
        return next(p for key, p in parameters if "c_attn" in key and "lora" not in key).data_ptr()

    assert first_layer("sorter") == first_layer("poet") == first_layer(base)


def test_a_classifier_answers_as_it_was_scored_and_says_how_sure_it_is(served, chat, folders):
    texts = ["11 fox fox", "12 dog dog", "what is the colour of the sky?"]
    expected = lorakit.generate(folders["sorter"], prompts=texts).texts
    choices = [chat("sorter", text).choices[0] for text in texts]
    assert [choice.message.content for choice in choices] == expected
    assert {*expected} == {"fox", "dog"}
    assert {choice.finish_reason for choice in choices} == {"stop"}
    completions = served.client.completions.create(model="sorter", prompt=texts, logprobs=0).choices
    assert [choice.text for choice in completions] == expected

    answers = lorakit.load(folders["sorter"]).saved.answers
    calibrated = [answers.confidence(sum(choice.logprobs.token_logprobs)) for choice in completions]
    assert [choice.confidence for choice in choices] == pytest.approx(calibrated, abs=1e-4)
    assert [*chat("sorter", texts[0], stream=True)][-1].choices[0].confidence == pytest.approx(calibrated[0])
    assert chat("poet", max_tokens=2).choices[0].confidence is None


@pytest.mark.parametrize(("model", "prompt"), [("poet", "the"), ("poet", "the "), ("talker", "the")])
def test_a_completion_is_what_generate_writes_streamed_or_not(served, folders, says, model, prompt):
    says(" quick brown fox jumps over the lazy dog", model)
    options = {"model": model, "prompt": prompt, "max_tokens": 5}
    whole = served.client.completions.create(**options)
    assert [whole.choices[0].text] == lorakit.generate(folders[model], prompt, max_new_tokens=5).texts
    assert whole.choices[0].text.startswith("q" if prompt.endswith(" ") else " q")
    assert (whole.object, whole.usage.completion_tokens) == ("text_completion", 5)
    *chunks, last = served.client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [*[None] * (len(chunks) - 1), "length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_each_of_n_choices_of_each_prompt_has_its_place_and_its_own_draw(served):
    def complete(prompt, **options):
        return served.client.completions.create(model="poet", prompt=prompt, max_tokens=6, seed=5, **options)

    both, first, second = complete(["hello", "the dog"], n=2), complete("hello"), complete("the dog")
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3] and len({*texts}) == 4
    assert texts[::2] == [first.choices[0].text, second.choices[0].text]
    assert both.usage.prompt_tokens == first.usage.prompt_tokens + second.usage.prompt_tokens
    assert complete("hello", top_p=0).choices[0].text == complete("hello", temperature=0).choices[0].text


def test_sixteen_clients_at_once_get_what_each_gets_alone(chat, monkeypatch):
    def ask(n):
        model = ("talker", "poet", "talker", "sorter")[n % 4]
        answer = chat(model, f"{n} fox " * (1 + n % 5), seed=n, max_tokens=16, stop="e")
        return answer.choices[0].message.content, answer.usage

    alone, sizes, forward = [*map(ask, range(16))], [], Engine._forward
    monkeypatch.setattr(Engine, "_forward", lambda *given: sizes.append(len(given[2])) or forward(*given))
    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(ask, range(16))] == alone
    assert max(sizes) > 1


def test_messages_are_laid_out_in_the_template_and_stay_text(chat, prompts, folders):
    call = {
        "id": "a" * 9,
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Lima"}'},
    }
    messages = [
        {"role": "developer", "content": "Be brief."},
        user([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a" * 9, "content": "rain"},
    ]
    chat(messages=messages, max_tokens=1)
    expected = f"[system]Be brief.</s>[user]one\ntwo</s>[assistant]{CALL}</s>[tool]rain</s>[assistant]"
    assert prompts(folders["talker"]).replace("</s> ", "</s>") == expected
    chat("sorter", messages=[{"role": "system", "content": "Sort."}, user("fox")])
    assert prompts(folders["sorter"]) == "Sort.\n\nfox\n"
    assert chat("sorter", "<|endoftext|>").usage.prompt_tokens > 5


@pytest.fixture(scope="module")
def others(tmp_path_factory, tiny, serving):
    """An adapter of pairs whose answers are calls, and one of a chat between people."""
    folder, cities = tmp_path_factory.mktemp("others"), ["Oslo", "Lima", "Rome"]
    options = {"model": {"name": tiny}, "train": {"max_steps": 1}, "report": {"sample_tokens": 0}}
    calls = [
        json.dumps({"name": "weather", "arguments": {"city": f"{cities[n % 3]} {n}"}}) for n in range(12)
    ]
    rows = [{"word": f"fox {n}", "completion": call} for n, call in enumerate(calls)]
    data = {"prompt_template": "Say {{ word }}!", "system": "Hi."}
    lorakit.fit(rows, data=data, output=folder / "caller", **options)
    lines = [f"1/2/24, 10:{n:02} - {'Ann' if n % 3 else 'Bob'}: hello {n}" for n in range(30)]
    (folder / "chat.txt").write_text("\n".join(lines))
    lorakit.fit(folder / "chat.txt", output=folder / "people", **options)
    with serving(folder / "caller", folder / "people", base=False) as running:
        yield folder, running.client


@pytest.mark.slow
def test_the_prompts_of_training_are_defaults_and_people_keep_their_names(others, prompts):
    folder, client = others
    create = client.chat.completions.create
    assert [model.id for model in client.models.list()] == ["caller", "people"]
    client.completions.create(model="caller", prompt="fox", max_tokens=1)
    assert prompts(folder / "caller") == "Hi.\n\nSay fox!\n"
    create(model="caller", messages=[user("fox")], max_tokens=1)
    assert prompts(folder / "caller") == "Hi.\n\nSay fox!\n"
    create(model="caller", messages=[{"role": "system", "content": ""}, user("fox")], max_tokens=1)
    assert prompts(folder / "caller") == "Say fox!\n"
    create(model="people", messages=[user("hi"), user("yo") | {"name": "Cy"}], max_tokens=1)
    assert prompts(folder / "people").split("<|endoftext|>") == ["", "<Bob> hi", "<Cy> yo", "<Ann>"]


@pytest.mark.slow
def test_an_adapter_of_json_keeps_its_schema_even_when_cut_and_its_calls_are_tool_calls(others):
    folder, client = others
    ask = partial(client.chat.completions.create, model="caller", messages=[user("fox")])
    [cut] = ask(max_tokens=5, response_format={"type": "json_object"}).choices
    assert [cut.message.content] == lorakit.generate(folder / "caller", "fox", max_new_tokens=5).texts
    assert ([*json.loads(cut.message.content)], cut.finish_reason) == (["name", "arguments"], "length")
    [call] = ask(tools=[WEATHER]).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.parametrize("model", ["poet", "talker"])
def test_no_chunk_holds_half_a_character_and_logprobs_have_the_bytes(chat, says, model):
    says(text := "Zoë 🐔🐔 the end", model)
    options = {"logprobs": True, "top_logprobs": 2, "temperature": 0}
    [whole], chunks = chat(model, **options).choices, [*chat(model, stream=True, **options)]
    assert whole.message.content == joined(chunks) == text
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *[None] * (len(chunks) - 1)]
    tokens = whole.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == text
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == tokens
    assert all(
        len(token.top_logprobs) == 2 and token.top_logprobs[0].bytes == token.bytes for token in tokens
    )
    cut = chat(model, max_completion_tokens=[token.bytes for token in tokens].index([0xF0]) + 6)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("Zoë 🐔", "length")


def test_the_logprobs_of_a_completion_are_those_of_the_stock_model(served, folders):
    answer = served.client.completions.create(
        model="poet", prompt="the", max_tokens=3, temperature=0, logprobs=3
    )
    logprobs, (model, tokenizer) = answer.choices[0].logprobs, lorakit.load(folders["poet"])
    ids = tokenizer(tokenizer.eos_token + "the", return_tensors="pt").input_ids
    expected = model(ids).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [*logprobs.top_logprobs[0].values()] == pytest.approx(expected, abs=1e-4)
    assert logprobs.token_logprobs[0] == logprobs.top_logprobs[0][logprobs.tokens[0]]
    assert len(logprobs.text_offset) == len(logprobs.tokens) == answer.usage.completion_tokens


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("o wo", "hell"),
        (["there", "world"], "hello "),
        ("hello", ""),
        (["world!", "there you are", ""], "hello world, hi there you"),
    ],
)
def test_a_stop_string_ends_an_answer_and_is_never_sent(chat, says, stop, expected):
    says("hello world, hi there you", "poet")
    whole = chat("poet", stop=stop, logprobs=True)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert joined(chat("poet", stop=stop, stream=True)) == expected
    assert len("".join(token.token for token in whole.choices[0].logprobs.content[:-1])) <= len(expected)
    is_shorter = whole.usage.completion_tokens < chat("poet").usage.completion_tokens
    assert is_shorter == (not expected.endswith("you"))


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>\nhm, so\n</think>\n\nblue\nsky", "hm, so", "blue"),
        ("<think>\n\n</think>\n\nblue", "", "blue"),
        ("<think>hm </thi", "hm </thi", ""),
        ("<thin ice", "", "<thin ice"),
    ],
)
def test_reasoning_comes_apart_from_the_content(chat, says, text, reasoning, content):
    says(text)
    message, chunks = chat(stop="\n").choices[0].message, [*chat(stop="\n", stream=True)]
    assert (getattr(message, "reasoning_content", ""), message.content) == (reasoning, content)
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == (reasoning, content)


@pytest.mark.slow
def test_a_prompt_may_open_the_reasoning(serving, folders, says, tmp_path):
    folder = shutil.copytree(folders["talker"], tmp_path / "thinker")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("[assistant]", "[assistant]<think>\n"))
    with serving(folder) as running:
        ask = partial(running.client.chat.completions.create, model="thinker", messages=[user("hi")])
        says("hm</think>blue")
        message = ask().choices[0].message
        assert (message.reasoning_content, message.content) == ("hm", "blue")
        says("{}")
        assert ask(response_format={"type": "json_object"}).choices[0].message.content == "{}"


def test_a_random_model_meets_the_response_format(served, chat, says):
    class Verdict(BaseModel):
        animal: Literal["fox", "dog"]
        is_sure: bool

    for model in ("talker", "sorter"):
        parse = served.client.chat.completions.parse
        [choice] = parse(model=model, messages=[user("fox")], response_format=Verdict, seed=0).choices
        assert choice.message.parsed.animal in ("fox", "dog") and choice.confidence is None
    assert chat(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"
    says({"a": [1]})
    assert json.loads(chat(response_format={"type": "json_object"}).choices[0].message.content) == {"a": [1]}
    assert chat("sorter", response_format={"type": "text"}).choices[0].message.content in ("fox", "dog")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_random_model_calls_a_tool_when_it_must(chat, choice):
    [answer] = chat(tools=[WEATHER], tool_choice=choice, parallel_tool_calls=False, seed=0).choices
    [call] = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})


def test_a_model_may_call_tools_or_answer_and_calls_are_streamed(served, chat, says):
    says(f"Let me see.\n\n{CALL}\n\n{CALL}")
    [whole] = chat(tools=[WEATHER]).choices
    with served.client.chat.completions.stream(
        model="talker", messages=[user("hi")], tools=[WEATHER]
    ) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Lima"}] * 2
        assert calls[0].id != calls[1].id
    assert chat(tools=[WEATHER], tool_choice="none").choices[0].message.tool_calls is None
    says("It is <b>blue</b>.")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in whole.message.tool_calls
    ]
    [choice] = chat(messages=[user("hi"), whole.message, *results], tools=[WEATHER]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is <b>blue</b>.")


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "nonsense"}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"top_k": 5}, "top_k"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 10**6}, "n"),
        ({"stop": [5]}, "stop[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [user([{"type": "text", "text": "what is it?"}, IMAGE])]}, "messages"),
        ({"messages": [user("hi"), {"role": "assistant", "content": "I"}]}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}, user("hi")]}, "messages"),
        ({"model": "poet", "messages": [{"role": "system", "content": "Rhyme."}, user("hi")]}, "messages"),
        ({"model": "poet", "messages": [user("hi"), user("ho")]}, "messages"),
        ({"model": "sorter", "messages": [{"role": "tool", "content": "5"}]}, "messages"),
        ({"model": "sorter", "tools": [WEATHER]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": 5}}]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tools"),
        ({"tools": [WEATHER], "tool_choice": "any"}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "response_format": {"type": "json_object"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": SCHEMA}, "response_format"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(chat, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_settings_that_change_nothing_pass(chat):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "user": "me", "stop": None}
    assert chat("sorter", **neutral).choices == chat("sorter").choices


def test_an_unknown_model_and_a_long_prompt_have_their_codes(served, chat):
    with pytest.raises(openai.NotFoundError, match="Did you mean sorter") as missing:
        chat("sorted")
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="128 tokens") as long:
        chat("sorter", "fox " * 200, stream=True)
    assert (long.value.code, long.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.BadRequestError, match="at most 128 choices"):
        served.client.completions.create(model="poet", prompt=["a"] * 13, n=10)
    full = chat("poet", "fox " * 120, max_tokens=10**9, temperature=0)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (128, "length")
