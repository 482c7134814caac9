import json

import pytest

import lorakit
from lorakit.errors import UserError
from tests.reading import preview

USUAL = "train.csv valid.csv test.csv"


@pytest.fixture
def folder(tmp_path, save):
    """Each file holds its own name: once, or as often as tells the held-out splits apart."""

    def folder(names):
        for name in names.split():
            rows = f"{name}\n" * {"valid.csv": 2, "test.csv": 3}.get(name, 1)
            save(name, f"text\n{rows}" if name.endswith(".csv") else rows)
        return tmp_path

    return folder


@pytest.mark.parametrize(
    ("names", "train"),
    [
        (USUAL, "train.csv"),
        ("trainset.csv devset.csv all.csv", "trainset.csv"),
        ("x_Train-1.csv x_Train-2.csv x_test.csv", "x_Train-1.csv x_Train-2.csv"),
        ("MyTrain.txt MyTestData.txt", "MyTrain.txt"),
        ("train/test.txt val/b.txt", "train/test.txt"),
        ("a.md b.md c.md eye-test.md training.md", None),
        ("dev/a.txt general/a.txt training/a.txt", None),
        ("contest.txt strain.txt", None),
    ],
)
def test_names_make_splits_only_where_they_surely_mean_them(folder, names, train):
    assert preview(folder(names), format="lines").texts == (train or names).split()


def test_what_is_left_out_is_named_and_counted(folder):
    found = preview(path := folder(f"{USUAL} cover.png"))
    assert "Held out: valid.csv. Left out: test.csv." in found.told
    assert found.dropped == {"files of other splits": 1, "files of other kinds": 1}
    assert preview(path / "*.csv").texts == ["train.csv"]
    assert preview(path, split="dev").texts == ["valid.csv"] * 2
    assert "Left out: valid.csv." in preview(path, eval=path / "test.csv").told


def test_which_split_is_held_out(folder, tiny):
    path = folder(USUAL)

    def held_out(**keys):
        return lorakit.preview(path, model={"name": tiny}, data=keys).eval_examples

    assert (held_out(), held_out(eval=str(path)), held_out(eval_fraction=0)) == (2, 2, 0)
    assert (held_out(eval_split="test"), held_out(eval=str(path / "test.csv"))) == (3, 3)
    with pytest.raises(UserError, match=r"no split 'extra'. Set data\.eval_split to one of test, train, val"):
        held_out(eval_split="extra")


def test_splits_as_the_keys_of_a_json_object(save, tiny):
    rows = {
        name: [{"text": f"{name} {n}"} for n in range(size)]
        for name, size in [("val", 2), ("train", 1), ("test", 3)]
    }
    path = save("a.json", json.dumps({"version": 1, **rows}))
    assert preview(path).texts == ["train 0"]
    assert preview(path, split="validation").texts == ["val 0", "val 1"]
    for keys, count in (({"eval_split": "val"}, 2), ({"eval": path}, 3)):
        result = lorakit.preview(path, model={"name": tiny}, data=keys)
        assert (result.examples, result.eval_examples) == (1, count)


def test_eval_scores_the_test_key_of_a_json_object(save, sorter):
    rows = [{"prompt": f"{n} fox fox", "completion": "fox"} for n in range(60, 65)]
    path = save("a.json", json.dumps({"train": rows[:3], "test": rows[3:]}))
    assert lorakit.evaluate(sorter.output, path).examples == 2
