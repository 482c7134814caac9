"""`lorakit.serve` on a free port of this computer, in a thread."""

import json
import shutil
import threading
from contextlib import contextmanager
from queue import Queue
from types import SimpleNamespace

import numpy as np
import pytest
from openai import OpenAI

import lorakit
from lorakit.inference.request import Request
from lorakit.serving.server import Server

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@contextmanager
def _serving(*models, **options):
    started, run = Queue(), Server.run

    def serve():
        try:
            lorakit.serve(models, port=0, **options)
        except Exception as error:
            started.put(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LORAKIT_API_KEY", raising=False)
        patch.setattr(Server, "run", lambda server: (started.put(server), run(server)))
        (thread := threading.Thread(target=serve, daemon=True)).start()
        if isinstance(server := started.get(), Exception):
            raise server
    url = f"http://127.0.0.1:{server._listener.getsockname()[1]}"
    try:
        with OpenAI(base_url=f"{url}/v1", api_key=options.get("api_key", "none"), max_retries=0) as client:
            yield SimpleNamespace(url=url, client=client, server=server)
    finally:
        server.stop()
        thread.join()


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="session")
def folders(tmp_path_factory, sorter, trained, tiny_llama):
    """Two adapters on one base, of labels and of lines, and a whole model with a chat template."""
    root = tmp_path_factory.mktemp("served")
    sources = {"sorter": sorter.output, "poet": trained.output, "talker": tiny_llama}
    copies = {name: shutil.copytree(source, root / name) for name, source in sources.items()}
    (copies["talker"] / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return copies


@pytest.fixture(scope="module")
def served(folders):
    with _serving(*folders.values()) as running:
        yield running


@pytest.fixture
def says(monkeypatch, folders):
    """Makes a random model write this text and stop, wherever its constraint lets it."""
    from lorakit.adapter.open import open_named

    choose = Request.choose

    def script(text, model="talker"):
        template = open_named(folders[model], False).template
        text = text if isinstance(text, str) else json.dumps(text)
        ids = [*template.tokenizer.encode([text])[0], template.end_id]
        if not template.tokenizer.decode(ids[:1], continues=True).strip() and text[0] != " ":
            del ids[0]  # SentencePiece's mark for the start of a word.

        def scripted(request, logits):
            logits = np.zeros_like(logits)
            logits[ids[min(len(request.ids), len(ids) - 1)]] = 50
            choose(request, logits)

        monkeypatch.setattr(Request, "choose", scripted)

    return script
