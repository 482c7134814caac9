import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import lorakit
from lorakit import RunError, UserError, share


class MockHub(BaseHTTPRequestHandler):
    """As much of the Hub's interface as an upload of small files uses."""

    def do_GET(self):
        hub = self.server
        files = [{"rfilename": name} for name in hub.files]
        self.reply(
            {"id": "me/chat", "private": hub.private, "sha": "1" * 40, "siblings": files}, hub.refusal or 200
        )

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{constants.ENDPOINT}/me/chat"
        if hub.refusal:
            self.reply({"error": "no"}, hub.refusal)
        elif self.path.endswith("/repos/create"):
            asked = json.loads(body)
            if hub.private is None:
                hub.private = bool(asked.get("private") or asked.get("visibility") == "private")
            self.reply({"url": url})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.private, server.files, server.refusal = None, {}, None
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_invented")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def merged(trained, tmp_path_factory):
    return lorakit.merge(trained.output, output=tmp_path_factory.mktemp("merged")).output


def test_a_push_replaces_the_model_that_the_repository_held(merged, hub, tmp_path, capsys):
    hub.files[".gitattributes"] = b"The Hub's own"
    lorakit.share(merged, output=tmp_path / "first", push="me/chat")
    assert "earlier commits" not in capsys.readouterr().err

    hub.files |= dict.fromkeys(["adapter_config.json", "model.safetensors", "run/metrics.jsonl"], b"old")
    lorakit.share(merged, output=tmp_path / "copy", push="me/chat")
    assert hub.files.pop(".gitattributes") == b"The Hub's own"
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "copy").iterdir()}
    told = capsys.readouterr().err
    assert "earlier commits" in told and "adapter_config.json, run/metrics.jsonl" in told


@pytest.mark.parametrize("public", [False, True])
def test_push_uploads_exactly_the_copy(merged, hub, tmp_path, public):
    result = share(merged, output=tmp_path, push="me/chat", public=public)
    assert hub.files == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert hub.private != public and result.url.endswith("/me/chat")


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"private": False}, UserError, "exists and is public"),
        ({"refusal": 401}, UserError, "hf auth login"),
        ({"refusal": 400}, RunError, "upload failed"),
    ],
)
def test_a_push_that_cannot_be_made_uploads_nothing(merged, hub, tmp_path, state, error, message):
    vars(hub).update(state)
    with pytest.raises(error, match=message):
        share(merged, output=tmp_path, push="me/chat")
    assert hub.files == {}


def test_an_adapter_is_pushed_only_with_a_base_that_others_can_name(
    trained, tiny, hub, tmp_path, monkeypatch
):
    adapter = trained.output
    with pytest.raises(UserError, match="--base"):
        share(adapter, output=tmp_path / "copy", push="me/chat")
    shutil.copytree(tiny, tmp_path / "me" / "tiny")
    monkeypatch.chdir(tmp_path)  # Here the id is found as a folder.
    share(adapter, output=tmp_path / "copy", push="me/chat", base="me/tiny")
    assert "adapter_model.safetensors" in hub.files
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == "me/tiny"
