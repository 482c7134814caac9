"""Other programs' servers, and what lorakit says that they should answer."""

import json
import shlex
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import torch

import lorakit
from lorakit.adapter.open import open_named
from lorakit.cli import main
from lorakit.data.records import Message
from tests.export.bases import TEXT

QUESTION, ANSWER = "what is the colour?", "it is  blue"
ASKED = [{"role": "user", "content": QUESTION}]
UNSEEN = [*ASKED, {"role": "assistant", "content": "red"}, {"role": "user", "content": TEXT + " Zoë 👩"}]


class Tuned:
    """An adapter that has learned one answer, with a system prompt and a prompt template, and its exports."""

    def __init__(self, base, folder, **more):
        data = {"train": [{"prompt": QUESTION, "completion": ANSWER}], "eval_fraction": 0, "answers": "text"}
        data |= {"system": "Be brief.", "prompt_template": "Q: {{ prompt }}"}
        train = {"max_steps": 30, "lr": 0.01, "save_epochs": None, "precision": "fp32"}
        settings = {"model": {"name": base}, "data": data, "train": train, "report": {"sample_tokens": 0}}
        self.base, self.adapter = base, lorakit.fit(output=folder / "adapter", **settings | more).output

    @cached_property
    def gguf(self):
        return Path(lorakit.merge(self.adapter, format="gguf").output)

    @cached_property
    def gguf_lora(self):
        """The result, after the command that it gives for the base."""
        result = lorakit.merge(self.adapter, format="gguf-lora")
        assert main(shlex.split(result.make_base)[1:]) == 0
        return result

    @cached_property
    def answer(self):
        return lorakit.generate(self.adapter, QUESTION, temperature=0, max_new_tokens=20).texts[0].strip()

    @cached_property
    def unseen_ids(self):
        template = open_named(self.adapter, False).template
        return template.prompt(template.with_defaults([Message(**message) for message in UNSEEN]))

    @cached_property
    def unseen_logprobs(self):
        """Of the five likeliest tokens. A learned answer would survive a wrong setting, and these do not."""
        model, _ = lorakit.load(self.adapter, device="cpu")
        return model(torch.tensor([self.unseen_ids])).logits[0, -1].log_softmax(-1).topk(5).values.tolist()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, port, ready, log, **options):
    """Yields a function that posts to the server, once it answers at the path `ready`."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        content = json.dumps(body).encode() if body else None
        with without_proxy.open(f"http://127.0.0.1:{port}/{path}", content, 60) as reply:
            return json.load(reply)

    def is_ready():
        with suppress(OSError):
            return post(ready)

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as server:
        try:
            while not is_ready():
                assert server.poll() is None, log.read_text(errors="replace")
                time.sleep(0.05)
            yield post
        finally:
            server.terminate()  # Not a kill, after which Ollama's runners would stay.
