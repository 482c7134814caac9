"""Adapters by Hub id, from a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import ModelCard, constants, snapshot_download

import lorakit
from lorakit.adapter.card import model_card
from lorakit.adapter.manifest import Base, Manifest
from lorakit.data.template import TemplateConfig, template_for
from lorakit.model.files import find_model
from lorakit.recipe import ModelSection
from tests.runs import python

COMMIT = "1" * 40
BY_ID = """
import lorakit, torch
from peft import AutoPeftModelForCausalLM

model, tokenizer = lorakit.load("someone/adapter", device="cpu")
ids = tokenizer("<José> hello", return_tensors="pt").input_ids
stock = AutoPeftModelForCausalLM.from_pretrained("someone/adapter")
torch.save((ids, model(ids).logits.detach(), stock(ids).logits.detach()), "logits.pt")
lorakit.merge("someone/adapter")
"""


def serving(files, sent=None):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            listing = [
                {"type": "file", "path": name, "rfilename": name, "size": len(body), "oid": COMMIT}
                for name, body in files.items()
            ]
            if path.startswith("/api/models/someone/adapter"):
                info = {"id": "someone/adapter", "sha": COMMIT, "siblings": listing}
                body = json.dumps(listing if "/tree/" in path else info).encode()
            else:
                body = files.get(path.rpartition("/")[2])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body or b"")))
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD()[: None if "/api/" in self.path else sent])

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.slow
def test_an_adapter_with_added_tokens_loads_and_merges_by_hub_id(trained, tmp_path, monkeypatch):
    with serving(
        {path.name: path.read_bytes() for path in trained.output.iterdir() if path.is_file()}
    ) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        python("-c", BY_ID, cwd=tmp_path)
        hub.shutdown()
    ids, *by_id = torch.load(tmp_path / "logits.pt")
    merged = lorakit.load(tmp_path / "adapters/adapter-merged", device="cpu")[0](ids).logits
    expected = lorakit.load(trained.output, device="cpu")[0](ids).logits
    for logits in (*by_id, merged):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_a_download_that_keeps_being_cut_says_so(tmp_path, monkeypatch):
    with serving({"config.json": b"{}" * 50}, sent=0) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(
            "lorakit.model.files.snapshot_download", partial(snapshot_download, endpoint=address)
        )
        monkeypatch.setattr("time.sleep", lambda _: None)
        with pytest.raises(lorakit.RunError, match=r"download of someone/adapter broke off.*same command"):
            lorakit.load("someone/adapter")
        hub.shutdown()


def test_weights_that_were_never_fetched_are_not_said_to_be_lacking(tiny, tmp_path, monkeypatch):
    cached = tmp_path / "models--someone--base"
    shutil.copytree(tiny, cached / "snapshots" / COMMIT, ignore=shutil.ignore_patterns("*.safetensors"))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(lorakit.UserError, match=r"Found no weights.*check the connection"):
        lorakit.load("someone/base")


def test_a_pinned_commit_that_transformers_cached_opens_offline(tiny, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny, tmp_path / "models--someone--base/snapshots" / COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    source = find_model(ModelSection(name="someone/base", revision=COMMIT))
    assert source.weight_files == [snapshot / "model.safetensors"]
    with pytest.raises(lorakit.UserError, match="not in the cache, and the Hub cannot be reached"):
        find_model(ModelSection(name="someone/base", revision="2" * 40))


def test_the_card_has_the_hubs_metadata(tokenizer):
    manifest = Manifest(Base("someone/base", COMMIT, None), TemplateConfig())
    assert ModelCard(
        model_card(manifest, template_for(tokenizer, manifest.template), is_adapter=True)
    ).data.to_dict() == {
        "base_model": "someone/base",
        "base_model_relation": "adapter",
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["lorakit", "lora"],
    }
