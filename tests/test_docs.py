import ast
import json
import re
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest

import lorakit
from lorakit.cli import main
from lorakit.data.sources import kinds
from lorakit.recipe_file import KEYS, load_recipe
from scripts.reference import generated_files
from tests.runs import lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGE = ROOT / "lorakit"
NOT_OUR_NAMES = {"auto", "datasets.Dataset"}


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

    short = {"model": {"name": str(tiny)}, "train": {"max_steps": 1}, "report": {"sample_tokens": 0}}
    Path("recipes").mkdir()
    Path("recipes/classify.yaml").write_text(
        json.dumps({"extends": str(ROOT / "recipes/classify.yaml"), **short})
    )

    guides = [ROOT / name for name in ("README.md", "docs/install.md", "docs/using.md", "docs/export.md")]
    commands = [line for page in guides for block in blocks(page, "sh") for line in block.splitlines()]
    ours = [shlex.split(line, comments=True)[1:] for line in commands if line.startswith("lorakit ")]
    for arguments in ours:
        assert main(arguments) == 0, arguments
    examples = [example for page in PAGES for example in blocks(page, "python")]
    for page in PAGES:
        names = {"lorakit": lorakit}
        for example in blocks(page, "python"):
            exec(example, names)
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


@cache
def defined_in(file):
    """Functions, classes, constants, and members as Class.member."""

    def names(body, prefix=""):
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield prefix + node.name
            if isinstance(node, ast.ClassDef):
                yield from names(node.body, f"{node.name}.")
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from (prefix + ast.unparse(target) for target in targets)

    return set(names(ast.parse(file.read_text("utf-8")).body)) if file.is_file() else set()


def missing_from_the_code(text):
    """Of the paths and names in backticks. "`name` in `file.py`" has to be defined in that very file."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    known = NOT_OUR_NAMES.union(KEYS, *map(defined_in, PACKAGE.rglob("*.py")))
    missing = []
    for span in re.findall(r"`([^`]+)`", prose):
        if re.fullmatch(r"[\w./-]*(/[\w.-]*|\.py|\.toml|\.txt)", span):
            if not ((PACKAGE / span).exists() or (ROOT / span).exists()):
                missing.append(span)
        elif re.fullmatch(r"[A-Za-z_][\w.]*", span) and span not in known:
            missing.append(span)
    placed = re.findall(r"`([\w.]+)`\s+in\s+[`\[]([\w/]+\.py)", prose)
    return missing + [f"{name} in {file}" for name, file in placed if name not in defined_in(PACKAGE / file)]


@pytest.mark.parametrize("page", ["walkthrough.md", "architecture.md"])
def test_the_files_and_functions_that_a_page_names_exist(page):
    assert missing_from_the_code((ROOT / "docs" / page).read_text("utf-8")) == []


def test_a_renamed_or_moved_name_would_be_noticed():
    text = "`gone`, `Pairs.gone`, `data/gone.py`, `gone/`, `prepare` in\n`model/load.py`, and `Pairs.parse`"
    assert missing_from_the_code(text) == [
        "gone",
        "Pairs.gone",
        "data/gone.py",
        "gone/",
        "prepare in model/load.py",
    ]


def test_the_source_in_architecture_md_is_read_as_pairs(tmp_path, monkeypatch, capsys):
    defined = {}
    exec(blocks(ROOT / "docs/architecture.md", "python")[0], defined)
    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, kinds.Kind((".qa",), defined["read_qa"])])
    (tmp_path / "sums.qa").write_text("1 + 1 = 2\nno sum\n")
    assert main(["preview", str(tmp_path / "sums.qa"), "--records"]) == 0
    output = capsys.readouterr()
    assert output.out == '{"prompt": "1 + 1", "completion": "2"}\n'
    assert "lines without =" in output.err
