import re
import shlex
import shutil
from pathlib import Path

import pytest

import lorakit
from lorakit.cli import main
from lorakit.recipe.load import load_recipe
from scripts.reference import generated_files
from tests.runs import lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore")
def test_the_commands_and_the_python_examples_run(save_random_model, tmp_path, monkeypatch, capsys):
    """Every model that they name is a tiny one here."""
    tiny = Path(save_random_model("gpt2", n_layer=1, n_embd=32, n_head=2))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "openai-community/gpt2")  # A folder of that name goes before the Hub.
    Path("my-text.txt").write_text("\n".join(lines(30)))
    lorakit.fit(ROOT / "recipes/chat.yaml", model={"name": str(tiny)}, train={"max_steps": 1})

    guides = [ROOT / name for name in ("README.md", "docs/install.md", "docs/using.md", "docs/export.md")]
    commands = [line for page in guides for block in blocks(page, "sh") for line in block.splitlines()]
    ours = [shlex.split(line, comments=True)[1:] for line in commands if line.startswith("lorakit ")]
    for arguments in ours:
        assert main(arguments) == 0, arguments
    examples = [example for page in PAGES for example in blocks(page, "python")]
    for example in examples:
        exec(example, {"lorakit": lorakit})
    assert len(ours) > 10
    assert len(examples) > 5
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_yaml_examples_are_valid_recipes(tmp_path):
    (tmp_path / "lines.yaml").write_text("train:")
    examples = [example for page in PAGES for example in blocks(page, "yaml")]
    for example in examples:
        (tmp_path / "example.yaml").write_text(example, "utf-8")
        load_recipe(tmp_path / "example.yaml", {}, needs_data=False)
    assert examples


def test_make_reference_has_nothing_to_change():
    assert [file.name for file, text in generated_files().items() if file.read_text("utf-8") != text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
