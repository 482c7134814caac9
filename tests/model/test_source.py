import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import lorakit
from lorakit import RunError, UserError
from tests.runs import python


class NoSuchRepository(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


class UnlistedCommit(NoSuchRepository):
    """A mirror that names a new commit before it has that commit's files."""

    def do_GET(self):
        self.send_response(404 if "/tree/" in self.path else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "someone/gpt3", "sha": "b" * 40}).encode())


class Refusing(NoSuchRepository):
    """It lists the model's files, as the Hub does for a gated one, and gives none of them."""

    status, code, message = 403, "GatedRepo", "Your request is awaiting a review from the authors."

    def do_GET(self):
        files = [{"type": "file", "path": "config.json", "size": 2, "oid": "c" * 40}]
        model = {"id": "someone/gpt3", "sha": "b" * 40, "siblings": [{"rfilename": "config.json"}]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in self.path else model).encode())

    def do_HEAD(self):
        self.send_response(self.status)
        self.send_header("X-Error-Code", self.code)
        self.send_header("X-Error-Message", self.message)
        self.end_headers()


class NarrowToken(Refusing):
    code, message = "", "Enable access to gated repositories in the settings of your token."


RESOLVE = """
from lorakit.errors import UserError
from lorakit.model.files import find_model
from lorakit.recipe import ModelSection
try:
    print(find_model(ModelSection(name="someone/gpt3")).revision)
except UserError as error:
    print(error)
"""


@contextmanager
def serving(handler, home, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        yield
        hub.shutdown()


@pytest.mark.slow
def test_an_unknown_model_is_told_from_a_lost_connection(tmp_path, monkeypatch):
    with serving(NoSuchRepository, tmp_path, monkeypatch):
        assert "the Hub has no such model" in python("-c", RESOLVE)
    assert "the Hub cannot be reached" in python("-c", RESOLVE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hub", "ours"),
    [(Refusing, r"is gated. Accept its licence at \S+/someone/gpt3"), (NarrowToken, "may read")],
)
def test_a_model_that_is_withheld_comes_with_the_hubs_own_advice(tmp_path, monkeypatch, hub, ours):
    with serving(hub, tmp_path, monkeypatch):
        assert re.search(f"{ours}.*The Hub says: {hub.message}", python("-c", RESOLVE))


def test_a_download_that_breaks_says_so(monkeypatch):
    def download(*_, local_files_only=False, **options):
        raise LocalEntryNotFoundError("") if local_files_only else RuntimeError("CAS service error\nin Rust")

    monkeypatch.setattr("lorakit.model.files.snapshot_download", download)
    with pytest.raises(RunError, match=r"broke off \(CAS service error\).*run the same command again"):
        lorakit.load("someone/gpt3")


@pytest.mark.slow
def test_a_cached_model_is_used_when_the_hub_cannot_list_a_newer_one(tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub/models--someone--gpt3", "a" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    with serving(UnlistedCommit, tmp_path, monkeypatch):
        assert python("-c", RESOLVE).strip() == commit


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


COMMANDS = {
    "load": lambda adapter, work: lorakit.load(adapter),
    "load in int8": lambda adapter, work: lorakit.load(adapter, quantize="int8"),
    "generate": lambda adapter, work: lorakit.generate(adapter, "hi", temperature=0),
    "eval": lambda adapter, work: lorakit.evaluate(adapter),
    "merge": lambda adapter, work: lorakit.merge(adapter),
    "mix": lambda adapter, work: lorakit.mix({adapter: 1}, output=work.folder / "mix"),
    "share": lambda adapter, work: lorakit.share(adapter, output=work.folder / "shared"),
    "fit": lambda adapter, work: work.fit(model={"name": adapter}),
}


def poison(folder, value):
    """In the last row, which the base's fingerprint does not read."""
    [file] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[next(name for name in tensors if "c_fc" in name and tensors[name].dim() == 2)][-1, -1] = value
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("damaged", "value"), [("adapter", torch.nan), ("base", torch.nan), ("base", -torch.inf)]
)
def test_weights_that_are_not_finite_are_refused_by_every_command(trained, tiny, work, damaged, value):
    adapter, base = (
        shutil.copytree(trained.output, work.folder / "adapter"),
        shutil.copytree(tiny, work.folder / "base"),
    )
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}))
    poison(work.folder / damaged, value)
    refusals = {}
    for name, command in COMMANDS.items():
        try:
            command(adapter, work)
        except UserError as error:
            refusals[name] = str(error)
    expected = re.compile(rf"{damaged}.\w+\.safetensors: \S*c_fc\S* has values that are NaN or infinite")
    assert {
        name: refusals.get(name) for name in COMMANDS if not expected.search(refusals.get(name, ""))
    } == {}
