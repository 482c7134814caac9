"""Who may ask, how much, and what happens when a client leaves or a model fails."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest

from lorakit.cli import main
from lorakit.inference.engine import Engine
from lorakit.inference.request import Request
from lorakit.serving import server as server_module
from lorakit.serving.choice import Choice

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

ASKED = {"model": "talker", "prompt": "a secret", "max_tokens": 2}


def begin(url, body=None, path="/v1/completions", **headers):
    connection = HTTPConnection(url.removeprefix("http://"))
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def send(*arguments, **headers):
    connection = begin(*arguments, **headers)
    response = connection.getresponse()
    status, body = response.status, json.loads(response.read())
    connection.close()
    assert status == 200 or {*body["error"]} == {"message", "type", "param", "code"}
    return status


def wait_until(holds):
    """pytest's timeout ends the wait for what never comes."""
    while not holds():
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234", "Origin": "http://[::1]:1234"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example:80"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_are_refused(served, headers, status):
    assert send(served.url, ASKED, **headers) == send(served.url, None, "/v1/models", **headers) == status


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b"[" * 10_000, b'{"seed": NaN}', b'{"prompt": "\\ud800"}']
)
def test_a_body_that_is_no_request_is_refused(served, body):
    assert send(served.url, body) == 400


def test_a_large_body_is_refused_even_in_chunks_and_there_are_no_other_pages(served):
    assert send(served.url, ASKED | {"prompt": "a" * 2**20}) == 413
    assert send(served.url, (b" " * 2**16 for _ in range(17))) == 413
    assert [send(served.url, None, path) for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3
    assert send(served.url) == 405


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(served, monkeypatch, stream):
    monkeypatch.setattr(server_module, "MAX_OPEN", 3)
    engine = served.server.models["talker"].engine
    with monkeypatch.context() as stalled:
        stalled.setattr(Engine, "_step_packed", lambda engine: time.sleep(0.001))
        assert send(served.url, ASKED | {"n": 4}) == 429
        client = begin(served.url, ASKED | {"n": 3, "stream": stream})
        wait_until(lambda: engine.is_busy)
        with pytest.raises(openai.RateLimitError):
            served.client.completions.create(**ASKED)
        assert served.client.models.list().data
        client.close()
        wait_until(lambda: not engine.is_busy)
    assert send(served.url, ASKED | {"n": 3}) == 200


def test_a_body_that_never_comes_does_not_keep_its_place(served, monkeypatch):
    monkeypatch.setattr(server_module, "_SECONDS_FOR_A_BODY", 0.01)
    assert send(served.url, b"{", **{"Content-Length": "100"}) == 408


def test_a_stream_arrives_while_the_model_is_still_writing(served, says, monkeypatch):
    says("hello world", "poet")
    has_arrived, choose = threading.Event(), Request.choose
    monkeypatch.setattr(
        Request, "choose", lambda r, logits: (r.ids and has_arrived.wait(), choose(r, logits))
    )
    monkeypatch.setattr("lorakit.inference.engine._guess", lambda tokens: [])
    stream = served.client.completions.create(model="poet", prompt="", stream=True)
    first = next(chunk.choices[0].text for chunk in stream if chunk.choices[0].text)
    has_arrived.set()
    assert first + "".join(chunk.choices[0].text for chunk in stream) == "hello world" != first


def test_a_failing_step_fails_its_requests_and_nothing_else(served, monkeypatch, capsys):
    def fail(*arguments):
        raise MemoryError("a secret")

    with monkeypatch.context() as patch:
        patch.setattr(served.server.models["talker"].engine, "_forward", fail)
        assert send(served.url, ASKED) == 500
        with pytest.raises(openai.APIError, match="MemoryError"):
            list(served.client.completions.create(**ASKED, stream=True))
        assert send(served.url, ASKED | {"model": "poet"}) == 200
    assert send(served.url, ASKED) == 200
    logged = capsys.readouterr().err
    assert "MemoryError" in logged and "secret" not in logged


def test_an_answer_that_cannot_be_read_fails_alone(served, monkeypatch):
    engine, advance = served.server.models["talker"].engine, Choice.advance

    def fragile(choice):
        if choice.request.config.seed:
            raise RecursionError
        advance(choice)

    monkeypatch.setattr(Choice, "advance", fragile)
    with monkeypatch.context() as stalled:
        stalled.setattr(Engine, "_step_packed", lambda engine: time.sleep(0.001))
        clients = [begin(served.url, ASKED | {"seed": seed}) for seed in (1, 0)]
        wait_until(lambda: len(engine._waiting) == 2)
    assert [client.getresponse().status for client in clients] == [500, 200]
    for client in clients:
        client.close()


def test_a_key_guards_the_api_and_stopping_answers_who_waits(serving, tiny, monkeypatch):
    asked = ASKED | {"model": Path(tiny).name}
    with serving(tiny, api_key="sesame") as running:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sésame"}):
            assert send(running.url, asked, **wrong) == send(running.url, None, "/v1/models", **wrong) == 401
        assert running.client.completions.create(**asked).choices
        monkeypatch.setattr(Engine, "_step_packed", lambda engine: time.sleep(0.001))
        waiting = begin(running.url, asked, Authorization="Bearer sesame")
        wait_until(lambda: running.server.requests == 2)
    assert waiting.getresponse().status == 503
    waiting.close()


def test_mistakes_are_named_before_anything_loads(monkeypatch, capsys):
    def refusal(*arguments):
        assert main(["serve", *arguments]) == 2
        return capsys.readouterr().err

    monkeypatch.delenv("LORAKIT_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --port" in refusal("nothing", "--port", str(taken.getsockname()[1]))
    assert "Change --port" in refusal("nothing", "--port", "70000")

    monkeypatch.setattr(socket, "create_server", lambda *given, **keys: pytest.fail("It must not listen."))
    for host in ("0.0.0.0", "::", "", "other.example"):
        assert "needs a key" in refusal("nothing", "--host", host)
    assert "is empty" in refusal("nothing", "--api_key", "")
    assert "both have the id same" in refusal("a/same", "b/same")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "lorakit[serve]" in refusal("nothing")


def test_an_adapter_keeps_its_name_where_its_base_has_the_same(serving, sorter, tiny, tmp_path):
    name = Path(tiny).name
    with serving(shutil.copytree(sorter.output, tmp_path / name)) as running:
        assert [model.id for model in running.client.models.list()] == [name, f"{name}-base"]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no signals to send.")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_a_signal_and_logs_no_secret(folders, number):
    command = [sys.executable, "-m", "lorakit", "serve", folders["talker"], "--port", "0", "--json"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit an ignored Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=os.environ | {"LORAKIT_API_KEY": "secret-key"}, **options) as process:
        try:
            logged = process.stderr.readline() + process.stderr.readline()
            url = re.search(r"http://127.0.0.1:\d+", logged)[0]
            assert send(url, ASKED) == 401
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret-key")
            stream = client.completions.create(**ASKED | {"max_tokens": 2000}, n=16, stream=True)
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            out, err = process.communicate()
        finally:
            process.kill()
    assert (process.returncode, json.loads(out), err) == (0, {"requests": 1}, "")
    assert "secret" not in logged
