import re
from pathlib import Path

import pytest

import lorakit
from lorakit.recipe_file import load_recipe
from scripts.reference import generated_files
from tests.runs import lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_python_examples_run(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lorakit.model.source._download", lambda *_: Path(tiny))
    Path("my-text.txt").write_text("\n".join(lines(30)))
    for source in ("my-text.txt", ROOT / "recipes/chat.yaml"):
        lorakit.fit(source, model={"name": tiny}, data={"max_length": 64}, train={"max_steps": 1})
    examples = [example for page in PAGES for example in blocks(page, "python")]
    for example in examples:
        exec(example, {"lorakit": lorakit})
    assert len(examples) > 3
    assert "Once upon a time" in capsys.readouterr().out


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
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
