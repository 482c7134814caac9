"""run.py, with the installers only recorded."""

import re
import runpy
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(tmp_path, monkeypatch):
    for name in ("run.py", "pyproject.toml", "constraints.txt", "lorakit/system/cards.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(venv, "create", lambda folder, **_: folder.mkdir(exist_ok=True))
    return SimpleNamespace(**runpy.run_path("run.py"))


@pytest.mark.parametrize(
    ("card", "build"), [("", "auto"), ("GTX 1080, 6.1, 581.29", "cu126"), ("RTX 4060, 8.9, 581.29", "cu130")]
)
@pytest.mark.parametrize("has_index", [True, False])
def test_it_installs_the_build_for_the_card_or_else_pips(script, monkeypatch, card, build, has_index):
    commands = []

    def run(command, **_):
        commands.append(" ".join(map(str, command)))
        return SimpleNamespace(stdout=card, returncode=int("--torch-backend" in command and not has_index))

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(subprocess, "call", lambda command: run(command).returncode)
    for _ in range(2):
        script.set_up(["dev"], None)
    first, *rest = [line for line in commands if ".[dev] --constraint constraints.txt" in line]
    assert f"--torch-backend {build}" in first
    assert ["-m pip install" in line for line in rest] == ([] if has_index else [True])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [("setup", "."), ("setup --extra gguf --extra excel", ".[gguf,excel]"), ("test --extra x", ".[dev,x]")],
)
def test_no_extra_is_dropped(script, monkeypatch, flags, wanted):
    installers = MagicMock(return_value=SimpleNamespace(stdout="", returncode=0))
    monkeypatch.setattr(subprocess, "run", installers)
    monkeypatch.setattr(subprocess, "call", lambda _: 0)
    monkeypatch.setattr(subprocess, "Popen", MagicMock())
    monkeypatch.setattr("sys.argv", ["run.py", *flags.split()])
    script.main()
    assert wanted in installers.call_args.args[0]


def test_setup_refuses_a_flag_that_nothing_would_read(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["run.py", "setup", "--extras", "gguf"])
    with pytest.raises(SystemExit):
        script.main()
    assert "setup does not take --extras gguf" in capsys.readouterr().err


def test_every_dependency_has_an_oldest_version(script):
    dependencies = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    pins = script.lower_bounds().split()
    assert "torch==2.11" in pins
    assert all(any(line.startswith(pin.partition("==")[0]) for pin in pins) for line in dependencies)


def test_every_dependency_is_pinned_once():
    def names(lines):
        return [re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in lines]

    pinned = names(re.findall(r".+==.+", (ROOT / "constraints.txt").read_text()))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert len(pinned) == len(set(pinned))
    for wanted in (project["dependencies"], *project["optional-dependencies"].values()):
        assert set(names(wanted)) <= {*pinned, "lorakit"}
