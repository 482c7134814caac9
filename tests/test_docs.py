import ast
import json
import re
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest

import lorakit
from lorakit.cli import VERBS, main, parse, verb_parser
from lorakit.data.sources import kinds
from lorakit.recipe_file import KEYS, SECTIONS, load_recipe
from scripts.reference import generated_files
from tests.runs import lines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGE = ROOT / "lorakit"
NOT_OUR_NAMES = {"auto", "datasets.Dataset"}
OTHERS_FLAGS = {"--multi_gpu", "--nproc_per_node", "--node_rank", "--master_addr"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def spans(text):
    """What stands in backticks outside the code blocks, each on one line."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


def commands_in(text):
    """The arguments of each line that starts with `lorakit`, perhaps in a comment."""
    found = re.findall(r"^(?:#  +|\$ )?lorakit (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(re.sub(r" [|>] .*", "", line), comments=True) for line in found]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_commands_and_the_python_examples_run(save_random_model, tmp_path, monkeypatch):
    """Every model that they name is a tiny one here."""
    tiny = Path(save_random_model("gpt2", n_layer=1, n_embd=32, n_head=2))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "openai-community/gpt2")  # A folder of that name goes before the Hub.
    shutil.copytree(tiny, "HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("my-text.txt").write_text("\n".join(lines(30)))
    lorakit.fit(ROOT / "recipes/chat.yaml", model={"name": str(tiny)}, train={"max_steps": 1})

    short = {"model": {"name": str(tiny)}, "train": {"max_steps": 1}, "report": {"sample_tokens": 0}}
    shutil.copytree(ROOT / "recipes/data", "recipes/data")
    Path("recipes/classify.yaml").write_text(
        json.dumps({"extends": str(ROOT / "recipes/classify.yaml"), **short})
    )

    guides = [ROOT / name for name in ("README.md", "docs/install.md", "docs/using.md", "docs/export.md")]
    ours = [arguments for page in guides for block in blocks(page, "sh") for arguments in commands_in(block)]
    for arguments in ours:
        assert main(arguments) == 0, arguments
    examples = [example for page in PAGES for example in blocks(page, "python")]
    for page in PAGES:
        names = {"lorakit": lorakit}
        for example in blocks(page, "python"):
            exec(example, names)
    assert ours and examples


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("recipes/**/*.yaml"))], ids=lambda page: page.name
)
def test_the_commands_that_are_shown_parse(page):
    for text in blocks(page, "sh") if page.suffix == ".md" else [page.read_text("utf-8")]:
        for arguments in commands_in(text):
            if "--help" not in arguments:
                settings = {key: value for key, value in parse(arguments).items() if key in KEYS}
                load_recipe(None, settings, needs_data=False)


def flags_of(verb):
    return verb_parser(verb).flags()


def unknown_keys_and_flags(text):
    """A flag by itself may be another program's, unless it has an underscore or a dot, as few but ours do."""
    unknown = []
    for span in spans(text):
        verb, flags = span.removeprefix("lorakit ").split(" ")[0], re.findall(r"(?<!\S)--[\w.]+", span)
        if verb in VERBS:
            unknown += [flag for flag in flags if flag not in flags_of(verb)]
        elif span.startswith("--") and re.search(r"[_.]", flags[0] if flags else ""):
            known = {"--print_schema", "--print_completion", *OTHERS_FLAGS}.union(*map(flags_of, VERBS))
            unknown += [flag for flag in flags if flag not in known]
        elif key := re.match(rf"({'|'.join(SECTIONS)})\.(\w+)(?=$|:)", span):
            is_file = key[2] in (
                "py",
                "md",
                "csv",
                "txt",
                "jsonl",
                "yaml",
                "gguf",
                "safetensors",
                "html",
                "arrow",
            )
            unknown += [] if key[0] in KEYS or is_file else [key[0]]
    return unknown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_keys_and_flags_that_a_page_names_exist(page):
    assert unknown_keys_and_flags(page.read_text("utf-8")) == []


def test_a_renamed_key_or_flag_would_be_noticed():
    text = (
        "`train.lr: 1`, `train.rate: 1`, `merge --top_p 1`, `--top_p`, `--top_k 1`, `--jinja`, `model.gguf`"
    )
    assert unknown_keys_and_flags(text) == ["train.rate", "--top_p", "--top_k"]


def test_the_pages_that_messages_and_recipes_name_exist():
    files = [ROOT / "run.py", *PACKAGE.rglob("*.py"), *ROOT.glob("recipes/*.yaml")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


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
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in headings]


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
    known = NOT_OUR_NAMES.union(KEYS, *map(defined_in, PACKAGE.rglob("*.py")))
    missing = []
    for span in spans(text):
        if re.fullmatch(r"[\w./-]*(/[\w.-]*|\.py|\.toml|\.txt)", span):
            if not ((PACKAGE / span).exists() or (ROOT / span).exists()):
                missing.append(span)
        elif re.fullmatch(r"[A-Za-z_][\w.]*", span) and span not in known:
            missing.append(span)
    placed = re.findall(r"`([\w.]+)`\s+in\s+[`\[]([\w/]+\.py)", text)
    return missing + [f"{name} in {file}" for name, file in placed if name not in defined_in(PACKAGE / file)]


@pytest.mark.parametrize("page", ["walkthrough.md", "architecture.md"])
def test_the_files_and_functions_that_a_page_names_exist(page):
    assert missing_from_the_code((ROOT / "docs" / page).read_text("utf-8")) == []


def test_a_renamed_or_moved_name_would_be_noticed():
    text = "`gone`, `Recipe.gone`, `data/gone.py`, `gone/`, `main` in\n`recipe.py`, and `Recipe.output`"
    assert missing_from_the_code(text) == [
        "gone",
        "Recipe.gone",
        "data/gone.py",
        "gone/",
        "main in recipe.py",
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
