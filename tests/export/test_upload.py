import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import lorakit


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


def test_a_push_replaces_the_model_that_the_repository_held(trained, hub, tmp_path, capsys):
    merged = lorakit.merge(trained.output, output=tmp_path / "merged").output
    hub.files[".gitattributes"] = b"The Hub's own"
    lorakit.share(merged, output=tmp_path / "first", push="me/chat")
    assert "earlier commits" not in capsys.readouterr().err

    hub.files |= dict.fromkeys(["adapter_config.json", "model.safetensors", "run/metrics.jsonl"], b"old")
    lorakit.share(merged, output=tmp_path / "copy", push="me/chat")
    assert hub.files.pop(".gitattributes") == b"The Hub's own"
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "copy").iterdir()}
    told = capsys.readouterr().err
    assert "earlier commits" in told and "adapter_config.json, run/metrics.jsonl" in told
