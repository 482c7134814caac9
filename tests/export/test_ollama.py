"""Each family's Modelfile gives lorakit's prompt and answer in the real Ollama. Nothing is pulled."""

import os
import shutil
import subprocess

import pytest

import lorakit
from tests.export.bases import BASES
from tests.export.programs import ASKED, UNSEEN, free_port, running

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed"),
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yields a function that creates the model of a folder, and returns one that chats with it."""
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    settings = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env = os.environ | settings | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}

    def chat(messages, **options):
        options |= {"temperature": 0, "num_thread": 1}
        asked = {"messages": messages, "options": options, "logprobs": True, "top_logprobs": 5}
        return post("api/chat", model="tuned", stream=False, **asked)

    def create(folder):
        command = ["ollama", "create", "tuned", "-f", f"{folder}/Modelfile"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        if "no longer supported" in done.stderr:
            pytest.skip("this Ollama takes no adapters")
        assert done.returncode == 0, done.stderr
        return chat

    with running(["ollama", "serve"], port, "api/version", home / "log", env=env) as post:
        yield create


def assert_answers_alike(chat, model):
    reply = chat(UNSEEN, num_predict=1)
    assert reply["prompt_eval_count"] == len(model.unseen_ids)
    theirs = [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
    assert theirs == pytest.approx(model.unseen_logprobs, abs=0.03)
    assert chat(ASKED, num_predict=20)["message"]["content"].strip() == model.answer


# Ollama 0.24's window is one token wider than the model's, which shows in one of 8 tokens.
@pytest.mark.parametrize("name", [name for name in BASES if name != "gemma3"])
def test_a_family_answers_as_in_lorakit(ollama, tuned, name):
    assert_answers_alike(ollama(tuned(name).gguf), tuned(name))


@pytest.mark.parametrize("name", ["llama3", "phi4"])
def test_an_adapter_answers_on_its_base(ollama, tuned, name):
    assert_answers_alike(ollama(tuned(name).gguf_lora.output), tuned(name))


def test_lines_are_continued(ollama, work):
    work.write(["the quick brown fox"])
    adapter = work.fit(train={"max_steps": 60, "save_epochs": None}).output
    chat = ollama(lorakit.merge(adapter, format="gguf").output)
    assert chat([{"role": "user", "content": "the quick"}])["message"]["content"].strip() == "brown fox"
