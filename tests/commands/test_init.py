import json
import re
from pathlib import Path

import pytest

from lorakit.commands.init import init
from lorakit.commands.preview import print_records
from lorakit.errors import UserError


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.mark.parametrize(
    ("name", "content", "format_", "record"),
    [
        ("my #1 é.txt", "hello world", "text", {"text": "hello world"}),
        ("a.csv", "id,Text\n1,hi\n", "lines", {"text": "hi"}),
        ("a.csv", "id,no: #\n1,a long poem\n", "lines", {"text": "a long poem"}),
        ("a.csv", "mr,ref\na b,c d\n", "pairs", {"prompt": "a b", "completion": "c d"}),
        (
            "a.json",
            '{"instruction":"a","input":"b","output":"c"}',
            "pairs",
            {"prompt": "a\n\nb", "completion": "c"},
        ),
    ],
)
def test_the_recipe_reads_the_data_even_after_a_move(
    tmp_path, monkeypatch, capsys, name, content, format_, record
):
    (tmp_path / "project" / name).write_text(content)
    assert init(name).format == format_
    monkeypatch.chdir(tmp_path)
    [recipe] = (tmp_path / "project").rename(tmp_path / "moved").glob("*.yaml")
    print_records(recipe)
    assert json.loads(capsys.readouterr().out) == record


def test_the_recipe_describes_only_the_data():
    Path("a.csv").write_text("text;team\na b;x\nc d;y\ne f;x\n")
    text = Path(init("a.csv", data={"delimiter": ";", "eval": "a.csv"}).output).read_text()
    assert re.findall(r"(?m)^ *(\w+):", text) == [
        *("data", "train", "eval", "format", "prompt_column", "completion_column", "delimiter")
    ]
    assert 'eval: "./a.csv"' in text


def test_a_fault_in_the_last_row_is_found_before_anything_is_written():
    Path("a.csv").write_text("prompt,completion\n" + "a,b\n" * 3000 + "a,b,c\n")
    with pytest.raises(UserError, match="line 3002"):
        init("a.csv")
    assert not Path("a.yaml").exists()


def test_a_folder_of_logs_and_prose_is_asked_about():
    Path("logs").mkdir()
    Path("logs/a.txt").write_text("[00:40] <ann> hi there\n[00:41] <bo> hello\n")
    Path("logs/story.txt").write_text("Once upon a time")
    with pytest.raises(UserError, match=r"add --data\.format chat"):
        init("logs")
    assert init("logs", data={"format": "chat"}).format == "chat"


def test_a_recipe_is_replaced_only_when_asked(tmp_path):
    data, recipe = tmp_path / "a.txt", tmp_path / "mine.yaml"
    data.write_text("hello")
    recipe.write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        init(data, output=recipe)
    assert recipe.read_text() == "mine"
    assert init(data, output=recipe, overwrite=True).output == str(recipe)
    assert "format: text" in recipe.read_text()


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("empty.txt", None, "is empty"),
        ("a.yaml", None, "a recipe already"),
        ("empty.txt", "empty.txt", r"\.yaml"),
    ],
)
def test_mistakes_write_nothing(tmp_path, data, output, message):
    (tmp_path / "project" / "empty.txt").touch()
    with pytest.raises(UserError, match=message):
        init(data, output=output, overwrite=True)
    assert [path.stat().st_size for path in (tmp_path / "project").iterdir()] == [0]
