"""Commands on local files ask nothing of the network, although the Hub is not turned off."""

import socket

import pytest

from tests.families import FAMILIES
from tests.runs import Workspace, python

# The hook stops each connection before it is made. Whether bitsandbytes asks for a kernel depends on the CPU,
# so here its import always does.
COMMANDS = """
import sys

attempts = []

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        attempts.append(arguments)
        raise ConnectionRefusedError
    if event == "import" and arguments[0] == "bitsandbytes.backends.cpu.ops":
        try:
            import kernels
            kernels.get_kernel("someone/kernel", version=1)
        except Exception:
            print("bitsandbytes asked")

sys.addaudithook(watch)
import lorakit

lorakit.preview("recipe.yaml")
lorakit.fit("recipe.yaml", train={"max_steps": 1})
lorakit.evaluate("out")
lorakit.generate("out", "hi", max_new_tokens=1)
lorakit.merge("out")
lorakit.mix({"out": 1}, output="mix")
lorakit.share("out", output="shared", allow_findings=True)
lorakit.fit("recipe.yaml", train={"max_steps": 1}, lora={"variant": "dora"}, output="dora")
lorakit.merge("dora")
lorakit.load("out", quantize="nf4")  # Nothing before it needs bitsandbytes.
print("attempts:", attempts)
"""


@pytest.mark.slow
def test_no_command_on_local_files_opens_a_connection(save_random_model, tmp_path, monkeypatch):
    Workspace(tmp_path, save_random_model("gpt_neo", **FAMILIES["gpt_neo"][0]))
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        printed = python("-c", COMMANDS, cwd=tmp_path)
    assert "bitsandbytes asked" in printed
    assert "attempts: []" in printed
