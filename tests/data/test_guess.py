"""What a bare command learns from the tables that people have."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest

import lorakit
from lorakit.cli import main
from lorakit.data import guess
from lorakit.errors import UserError
from tests.reading import _preview, preview

THINGS = [
    "kettle",
    "lamp",
    "chair",
    "desk",
    "towel",
    "pillow",
    "mirror",
    "rug",
    "vase",
    "clock",
    "shelf",
    "stool",
]
CELLS = {
    "text": lambda n: f"the {THINGS[n]} came late",
    "other": lambda n: f"we will replace the {THINGS[n]}",
    "third": lambda n: f"about a {THINGS[n]}",
    "word": lambda n: THINGS[n],
    "label": lambda n: ["real", "junk"][n % 2],
    "label3": lambda n: ["low", "mid", "high"][n % 3],
    "bit": lambda n: n % 2,
    "stars": lambda n: 1 + n % 4,
    "number": lambda n: 100 + n,
    "hash": lambda n: f"0f3a{n}c-77e1",
    "date": lambda n: f"2024-01-0{1 + n % 2}",
    "day": lambda n: f"{10 + n} Jan 2024",
    "person": lambda n: ["Ann", "Bo"][n % 2],
    "same": lambda n: "web",
    "sql": lambda n: f"SELECT count(*) FROM {THINGS[n]}",
    "schema": lambda n: f"CREATE TABLE {THINGS[n]} (n int)",
    "object": lambda n: {"name": THINGS[n], "count": n},
    "list": lambda n: [THINGS[n], "thing"],
    "squad": lambda n: {"text": [THINGS[n]], "answer_start": [4]},
    "spans": lambda n: [{"text": THINGS[n], "answer_start": 4}],
    "both": lambda n: {"en": CELLS["text"](n), "fr": CELLS["other"](n)},
    "ticket": lambda n: {"body": CELLS["text"](n), "id": n},
}
TEXT, OTHER, THIRD, SQL, SCHEMA = (CELLS[kind](0) for kind in ("text", "other", "third", "sql", "schema"))


@pytest.fixture
def table(tmp_path):
    def table(columns, count=12, name=None):
        """`columns` is such as "id=number,text": each name, and the kind of its cells if that differs."""
        kinds = {
            column.rpartition("=")[0] or column: column.rpartition("=")[2] for column in columns.split(",")
        }
        rows = [{column: CELLS[kind](n) for column, kind in kinds.items()} for n in range(count)]
        is_nested = any(isinstance(cell, list | dict) for cell in rows[0].values())
        path = tmp_path / (name or ("a.jsonl" if is_nested else "a.csv"))
        with path.open("w", newline="", encoding="utf-8") as file:
            if is_nested:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                header = [] if "1" in kinds else [kinds]
                csv.writer(file).writerows([*header, *(row.values() for row in rows)])
        return path

    return table


@pytest.mark.parametrize(
    ("columns", "first"),
    [
        ("text,category=label", (TEXT, "real")),
        ("text,label=bit", (TEXT, "0")),
        ("c1=label,c2=text", (TEXT, "real")),
        ("1=label,2=text", (TEXT, "real")),
        ("1=text,2=other", (TEXT, OTHER)),
        ("id=number,text,spam=bit", (TEXT, "0")),
        ("text,label=bit,label_text=label", (TEXT, "real")),
        ("text,category_id=bit,category=label", (TEXT, "real")),
        ("text,label,category=label3", (TEXT, "real")),
        ("tweetId=hash,created=date,airline_sentiment=label,author=person,tweet=text", (TEXT, "real")),
        ("review=text,rating=stars,sentiment=label", (TEXT, "real")),
        ("id=number,Subject line=third,title=word,body=text,label", (f"{THIRD}\nkettle\n{TEXT}", "real")),
        ("subject=third,body=text,team=label", (f"{THIRD}\n{TEXT}", "real")),
        ("title=text,category=label", (TEXT, "real")),
        ("premise=text,hypothesis=other,label,why=third", (f"{TEXT}\n{OTHER}", "real")),
        ("mr=text,ref=other", (TEXT, OTHER)),
        ("source=text,target=other", (TEXT, OTHER)),
        ("notes=text,category=label", (TEXT, "real")),
        ("image=object,text", TEXT),
        ("Complaint=text,Week=number,Remedy=other", (TEXT, OTHER)),
        ("term=word,definition=text", ("kettle", TEXT)),
        ("summary=other,article=text", (TEXT, OTHER)),
        ("prompt=text,gpt4_response=other", (TEXT, OTHER)),
        ("query=sql,question=text", (TEXT, SQL)),
        ("query=sql,pieces=list,question=text,tree=object", (TEXT, SQL)),
        ("question=text,schema,sql", (f"{TEXT}\n{SCHEMA}", SQL)),
        ("question=text,schema,answer=sql", (f"{TEXT}\n{SCHEMA}", SQL)),
        ("question=text,choices=list,answer=bit", (f'{TEXT}\n["kettle", "thing"]', "0")),
        ("question=text,answer=other,category=label", (TEXT, OTHER)),
        ("instruction=text,output=object", (TEXT, '{"name": "kettle", "count": 0}')),
        ("ask=text,fields=object", (TEXT, '{"name": "kettle", "count": 0}')),
        ("facts=object,description=text", ('{"name": "kettle", "count": 0}', TEXT)),
        ("context=other,question=text,answers=squad", (f"{OTHER}\n{TEXT}", "kettle")),
        ("question=text,answers=spans", (TEXT, "kettle")),
        ("text,labels=list", (TEXT, '["kettle", "thing"]')),
        ("id=number,translation=both", (TEXT, OTHER)),
        ("ticket,label", (TEXT, "real")),
        ("id=number,text,date,author=person", TEXT),
        ("posted=day,review=text,category=label", (TEXT, "real")),
        ("quote=text,author=person", TEXT),
        ("key=hash,story=text,posted=date", TEXT),
        ("text,origin=same", TEXT),
        ("text,category=same", TEXT),
        ("slug=word,title=third,text,meta=object", TEXT),
        ("Prompt=text,Category=label,Challenge=label3,Note=other", TEXT),
    ],
)
def test_preview_and_init_make_the_same_guess(table, tmp_path, columns, first):
    found = preview(path := table(columns))
    assert (found.texts[0], len(found.texts)) == (first, 12)
    assert preview(lorakit.init(path, output=tmp_path / "a.yaml").output).records == found.records


@pytest.mark.parametrize(
    ("columns", "firsts"),
    [
        ("review=text,rating=stars", [(TEXT, "1"), TEXT]),
        ("date,text,device=label", [(TEXT, "real"), TEXT]),
        ("prompt=text,category=label", [(TEXT, "real"), TEXT]),
        ("text,simplified=other", [(TEXT, OTHER), TEXT]),
        ("a=text,b=other,c=third", [(f"{TEXT}\n{OTHER}", THIRD), THIRD]),
        ("s1=text,s2=other,score=number", [(TEXT, OTHER), (f"{TEXT}\n{OTHER}", "100"), OTHER]),
        ("fact=other,question=text", [(OTHER, TEXT), (TEXT, OTHER), TEXT]),
        ("character=person,dialogue=text", [("Ann", TEXT), TEXT]),
        ("speaker=person,text,intent=label", [(TEXT, "real"), ("Ann", TEXT), TEXT]),
        (
            "text,category=label,priority=label3",
            [(TEXT, "real"), (TEXT, "low"), (TEXT, '{"category": "real", "priority": "low"}'), TEXT],
        ),
        (
            'it\'s $(x) `y`=text,-b \\n "c"=other,my rating=stars',
            [(TEXT, OTHER), (f"{TEXT}\n{OTHER}", "1"), OTHER],
        ),
        ("question=text,answer=other,score=stars", [(TEXT, OTHER), (TEXT, "1")]),
    ],
)
def test_in_doubt_each_reading_comes_with_flags_that_work(table, tmp_path, columns, firsts):
    path, recipe = table(columns), tmp_path / "a.yaml"
    with pytest.raises(UserError) as stop:
        preview(path)
    with pytest.raises(UserError, match="--data"):
        lorakit.init(path, output=recipe)
    assert not recipe.exists()
    options = list(map(shlex.split, re.findall(r"(?m)^    (--.*)", str(stop.value))))
    assert [_preview(path, "--records", *flags).texts[0] for flags in options] == firsts
    assert main(["init", str(path), "--output", str(recipe), *options[0]]) == 0
    assert preview(recipe).texts[0] == firsts[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_rows_are_enough(table, count):
    assert preview(table("text,category=label3", count)).texts[0] == (TEXT, "low")
    assert preview(table("mr=text,ref=other", count)).texts[0] == (TEXT, OTHER)


def test_a_comma_in_every_text_does_not_split_a_table_of_semicolons(tmp_path):
    (tmp_path / "a.csv").write_text("review;team\n" + "".join(f"late, {t};{len(t) % 2}\n" for t in THINGS))
    assert preview(tmp_path / "a.csv").texts[0] == ("late, kettle", "0")


def test_the_reason_and_the_other_reading_are_told(table):
    told = preview(table("text,category=label")).told
    assert (
        "Learning 'category' from 'text'" in told and "2 labels" in told and "--data.text_column text" in told
    )


@pytest.mark.parametrize(
    "keys",
    [{"format": "lines"}, {"format": "text"}, {"text_column": "text"}, {"unused_columns": "[category]"}],
)
def test_a_recipe_that_asks_for_the_text_gets_it(table, keys):
    assert preview(table("text,category=label"), **keys).texts[0] == TEXT


def test_every_row_of_every_file_counts(tmp_path):
    for name, label in [("a", "billing"), ("b", "bug")]:
        (tmp_path / f"{name}.csv").write_text(
            "text,team\n" + "".join(f"a {n},{label}\n" for n in range(1100))
        )
    assert preview(tmp_path).texts[-1] == ("a 1099", "bug")


def test_tables_of_other_columns_each_give_their_own_text(table, tmp_path):
    table("id=number,text"), table("body=other,url=hash", name="b.csv")
    assert preview(tmp_path).texts[::12] == [TEXT, OTHER]


def test_a_rare_value_is_a_label_only_under_a_labels_name(tmp_path):
    rows = "".join(f"the fox {n},{'rare' if n == 70 else 'usual'}\n" for n in range(100))
    for name, first in [("label", ("the fox 0", "usual")), ("status", "the fox 0")]:
        (tmp_path / "a.csv").write_text(f"text,{name}\n{rows}")
        assert preview(tmp_path / "a.csv").texts[0] == first


def test_fields_that_some_rows_lack(tmp_path):
    rows = [
        {"body": f"the fox {n}", "label": n % 2} | ({"title": f"on {n}"} if n % 3 else {}) for n in range(9)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"body": "no label"}])))
    found = preview(tmp_path / "a.jsonl")
    assert found.texts[1] == ("the fox 1\non 1", "1") and found.dropped == {"rows without a completion": 1}


def test_a_large_table_is_profiled_once_until_it_changes(tmp_path, monkeypatch):
    path, text = tmp_path / "a.csv", "the quick brown fox " * 500
    path.write_text("text,team\n" + "".join(f"{n} {text},{n % 2}\n" for n in range(60)))
    first = preview(path).records
    with monkeypatch.context() as patch:
        patch.delattr(guess, "_profile")
        assert preview(path).records == first
    path.write_text("text,team\n" + "".join(f"{n} {text},same\n" for n in range(60)))
    assert preview(path).texts[0] == f"0 {text}"


@pytest.mark.parametrize(
    ("columns", "saved", "learned"),
    [
        ("note=third,complaint=text,team=label,kind=label3", {"prompt_column", "completion_column"}, "low"),
        ("story=text,origin=same", {"text_column"}, TEXT),
    ],
)
def test_later_commands_reuse_the_guess(table, tiny, tmp_path, examples, columns, saved, learned):
    quick = {"train.max_steps": 1, "report.sample_tokens": 0, "report.metrics": []}
    output = lorakit.fit(table(columns), model={"name": tiny}, output=tmp_path / "out", **quick).output
    assert json.loads(Path(output, "lorakit.json").read_bytes())["template"]["row_keys"].keys() == saved
    wider = table(f"{columns},category=bit,more=other", name="wider.csv")  # Alone, it is read otherwise.
    assert examples(wider.read_text(), "b.csv", model=output).learned.startswith(learned)
    assert lorakit.evaluate(output, wider, metrics=[]).seen_examples == 11


def test_a_model_of_plain_text_goes_on_to_learn_labels(trained, table, examples):
    assert (
        examples(table("text,category=label").read_text(), "b.csv", model=trained.output).learned[:4]
        == "real"
    )
