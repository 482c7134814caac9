"""Every kind of template that lorakit writes gives lorakit's prompt and answer in the real llama-server."""

import shlex
import shutil
from pathlib import Path

import pytest

import lorakit
from lorakit.inference.engine import Engine
from tests.export.bases import BASES
from tests.export.programs import ASKED, UNSEEN, Tuned, free_port, running

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUESTION, ANSWER = "what is the colour?", "it is blue"
AWKWARD = 'Zoë\'s "{{ x }}" \\ 👩\u200d🔧'
PAIRS = [{"prompt": QUESTION, "completion": ANSWER}]
SAID = [{"speaker": "Bo", "text": QUESTION}, {"speaker": AWKWARD, "text": ANSWER}]
PEOPLE = SAID * 3 + SAID[1:]
EXCHANGE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
TEMPLATED = {"system": "Be 'brief'.\n\u00a0OK?", "prompt_template": "Q: {{ prompt }} \\"}
OWN = (
    "{% for m in messages %}{{ '[' + m.role + ']\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]\n' }}{% endif %}"
)
KINDS = {
    "pairs": ("tiny", None, {"train": PAIRS}),
    "pairs with a system prompt and a prompt template": ("tiny", None, {"train": PAIRS, **TEMPLATED}),
    "pairs in SentencePiece": ("tiny_llama", None, {"train": PAIRS}),
    "roles": ("tiny", None, {"train": [{"messages": EXCHANGE * 2}], "system": "Be brief."}),
    "roles in SentencePiece": ("tiny_llama", None, {"train": [{"messages": EXCHANGE * 2}]}),
    "people": ("tiny", None, {"train": PEOPLE}),
    "people in SentencePiece": ("tiny_llama", None, {"train": PEOPLE}),
    "the model's own with a date": (
        "tiny",
        "{{ strftime_now('%d %b %H%M%S') }}" + OWN,
        {"train": PAIRS},
    ),
    "the model's own": ("tiny", OWN, {"train": PAIRS}),
    "the model's own with defaults": ("tiny_llama", OWN, {"train": PAIRS, **TEMPLATED}),
}


def llama_server(command, folder):
    port = free_port()
    return running(
        [*command, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline"],
        port,
        "health",
        folder / "log",
    )


def serving(adapter, folder):
    file = Path(lorakit.merge(adapter, output=folder / "gguf", format="gguf").output, "model.gguf")
    return llama_server(["llama-server", "-m", file], folder)


@pytest.fixture
def prompts(monkeypatch):
    """The ids of every prompt that lorakit gives a model."""
    seen, real = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda self, request: seen.append(request.prompt) or real(self, request)
    )
    return seen


def served_prompt(post, messages):
    prompt = post("apply-template", messages=messages)["prompt"]
    return post("tokenize", content=prompt, add_special=True)["tokens"]


def learn_by_heart(folder, base, data):
    train = {"max_steps": 100, "lr": 0.01, "save_epochs": None, "precision": "fp32"}
    settings = {"data": data | {"eval_fraction": 0}, "train": train, "report": {"sample_tokens": 0}}
    return lorakit.fit(model={"name": str(base)}, output=folder / "adapter", **settings).output


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_gets_the_prompts_and_answers_of_lorakit(kind, request, tmp_path, prompts):
    model, own_template, data = KINDS[kind]
    base = shutil.copytree(request.getfixturevalue(model), tmp_path / "base")
    if own_template:
        (base / "chat_template.jinja").write_text(own_template)
    adapter = learn_by_heart(tmp_path, base, data)
    ours = lorakit.chat(adapter, lines=[QUESTION] * 2, temperature=0, max_new_tokens=20).messages
    assert ours[1].text == ANSWER
    with serving(adapter, tmp_path) as post:
        assert [served_prompt(post, EXCHANGE[:1]), served_prompt(post, (EXCHANGE * 2)[:3])] == prompts[-2:]
        reply = post("v1/chat/completions", messages=EXCHANGE[:1], temperature=0, max_tokens=30)
    assert reply["usage"]["prompt_tokens"] == len(prompts[-2])
    assert reply["choices"][0]["message"]["content"].strip() == ours[1].text


def test_lines_are_continued_as_lorakit_continues_them(tiny, tmp_path, prompts):
    adapter = learn_by_heart(tmp_path, tiny, {"train": [f"{QUESTION} {ANSWER}"], "format": "lines"})
    ours = lorakit.generate(adapter, QUESTION, temperature=0).texts
    with serving(adapter, tmp_path) as post:
        prompt = f"<|endoftext|>{QUESTION}"
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == prompts[-1]
        assert [post("completion", prompt=prompt, temperature=0)["content"]] == ours == [f" {ANSWER}"]
        assert served_prompt(post, EXCHANGE[:1]) == prompts[-1]


def assert_answers_alike(command, model, folder):
    with llama_server(command, folder) as post:
        assert served_prompt(post, UNSEEN) == model.unseen_ids
        [first] = post("completion", prompt=model.unseen_ids, n_predict=1, n_probs=5)[
            "completion_probabilities"
        ]
        reply = post("v1/chat/completions", messages=ASKED, temperature=0, max_tokens=20)
    theirs = [token["logprob"] for token in first["top_logprobs"]]
    assert theirs == pytest.approx(model.unseen_logprobs, abs=0.03)
    assert reply["choices"][0]["message"]["content"].strip() == model.answer


@pytest.mark.parametrize("name", BASES)
def test_a_family_answers_as_in_lorakit_merged_and_on_its_base(tuned, name, tmp_path):
    model = tuned(name)
    assert_answers_alike(["llama-server", "-m", model.gguf / "model.gguf"], model, tmp_path)
    assert_answers_alike(shlex.split(model.gguf_lora.serve), model, tmp_path)


def test_rslora_answers_on_its_base(tiny, tmp_path):
    model = Tuned(tiny, tmp_path, lora={"variant": "rslora"})
    assert_answers_alike(shlex.split(model.gguf_lora.serve), model, tmp_path)


@pytest.mark.parametrize("name", ["pairs", "pairs-template", "roles", "people", "version-1"])
def test_an_adapter_of_an_earlier_release_is_served(name, tmp_path, prompts):
    """The template that its folder holds for pairs is one on which llama-server exits."""
    adapter = shutil.copytree(FIXTURES / "v2/finished" / name, tmp_path / "adapter")
    settings = adapter / "adapter_config.json"
    settings.write_text(settings.read_text().replace("/fixture", (FIXTURES / "v2").as_posix()))
    lorakit.chat(adapter, lines=[QUESTION], max_new_tokens=1)
    with serving(adapter, tmp_path) as post:
        assert served_prompt(post, EXCHANGE[:1]) == prompts[-1]
