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


OLD_CARD, NEW_CARD = "GTX 1080, 6.1, 581.29", "RTX 4060, 8.9, 581.29"


@pytest.fixture
def installers(monkeypatch):
    def pretend(card, has_index=True, system="linux"):
        commands = []

        def call(command):  # It takes no option that would hide what the installer says.
            commands.extend([" ".join(map(str, command))] * ("--editable" in command))
            return int("--torch-backend" in command and not has_index)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("sys.platform", system)
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=card))
        monkeypatch.setattr(subprocess, "call", call)
        return commands

    return pretend


@pytest.mark.parametrize(("card", "build"), [("", "auto"), (OLD_CARD, "cu126"), (NEW_CARD, "cu130")])
def test_it_installs_the_build_for_the_card_once(script, installers, card, build):
    commands = installers(card)
    for _ in range(2):
        script.set_up(["dev"], None)
    [command] = commands
    assert f"--torch-backend {build} --editable .[dev] --constraint constraints.txt" in command


@pytest.mark.parametrize(("card", "system"), [("", "win32"), (NEW_CARD, "linux")])
def test_pip_steps_in_where_its_default_build_is_right(script, installers, card, system):
    commands = installers(card, has_index=False, system=system)
    script.set_up([], None)
    assert "-m pip install" in commands[-1]


@pytest.mark.parametrize(("card", "system"), [(NEW_CARD, "win32"), (OLD_CARD, "linux")])
def test_no_build_is_installed_that_cannot_use_the_card(script, installers, monkeypatch, card, system):
    commands = installers(card, has_index=False, system=system)
    for _ in range(2):
        with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES=-1"):
            script.set_up([], None)
    assert not any("-m pip install" in command for command in commands)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    script.set_up([], None)


@pytest.mark.parametrize("libraries", ["Lib/site-packages", "lib/python3.11/site-packages"])
@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_a_build_for_the_cpu_is_replaced_once_there_is_a_card(script, installers, libraries, cuda):
    installers("")
    script.set_up([], None)
    Path(".venv", libraries, "torch").mkdir(parents=True)
    Path(".venv", libraries, "torch/version.py").write_text(f"cuda = {cuda!r}")
    commands = installers(NEW_CARD)
    script.set_up([], None)
    assert ["--reinstall-package torch" in command for command in commands] == ([] if cuda else [True])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [("setup", "."), ("setup --extra gguf --extra excel", ".[gguf,excel]"), ("test --extra x", ".[dev,x]")],
)
def test_no_extra_is_dropped(script, installers, monkeypatch, flags, wanted):
    commands = installers("")
    monkeypatch.setattr(subprocess, "Popen", MagicMock())
    monkeypatch.setattr("sys.argv", ["run.py", *flags.split()])
    script.main()
    assert wanted in commands[0].split()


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
