import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import lorakit
from lorakit import UserError
from tests.runs import python


class NoSuchRepository(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_model_is_told_from_a_lost_connection(tmp_path, monkeypatch):
    script = """
from lorakit.errors import UserError
from lorakit.model.source import resolve_source
from lorakit.recipe import ModelSection
try:
    resolve_source(ModelSection(name="someone/gpt3"))
except UserError as error:
    print(error)
"""
    with HTTPServer(("127.0.0.1", 0), NoSuchRepository) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        assert "the Hub has no such model" in python("-c", script)
        hub.shutdown()
    assert "the Hub cannot be reached" in python("-c", script)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("tokenizer*", "no tokenizer files"), ("*.safetensors", "no weights"), ("config.json", "neither")],
)
def test_an_incomplete_folder_names_what_it_lacks(tiny, tmp_path, lost, message):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(UserError, match=message):
        lorakit.load(folder)


def test_weights_that_would_be_filled_in_at_random_are_refused(tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"n_layer": 2', '"n_layer": 3'))
    with pytest.raises(UserError, match="missing or of another shape"):
        lorakit.load(config.parent)
