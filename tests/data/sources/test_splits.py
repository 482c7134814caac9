import pytest

from lorakit.data.sources.opening import held_out_sources, training_sources
from lorakit.errors import UserError
from lorakit.recipe import DataSection

USUAL = "train.csv valid.csv test.csv"


@pytest.fixture
def parts(tmp_path, save, tally):
    """The files that are trained on, and those that are held out."""

    def parts(names, train="", **keys):
        for name in names.split():
            save(name, "text\nhello\n")
        data = DataSection(train=str(tmp_path / train), **keys)
        return tuple(
            " ".join(source.files[0].relative_to(tmp_path).as_posix() for source in sources(data, tally))
            for sources in (training_sources, held_out_sources)
        )

    return parts


@pytest.mark.parametrize(
    ("names", "keys", "train", "held_out"),
    [
        (USUAL, {}, "train.csv", "valid.csv"),
        (USUAL, {"train": "*.csv"}, "train.csv", "valid.csv"),
        (USUAL, {"eval_split": "test"}, "train.csv", "test.csv"),
        (USUAL, {"eval_fraction": 0}, "train.csv", ""),
        (USUAL, {"split": "validation"}, "valid.csv", ""),
        ("trainset.csv devset.csv all.csv", {}, "trainset.csv", "devset.csv"),
        ("x_Train-1.csv x_Train-2.csv x_test.csv", {}, "x_Train-1.csv x_Train-2.csv", ""),
        ("MyTrain.txt MyTestData.txt", {}, "MyTrain.txt", ""),
        ("train/test.txt val/b.txt", {}, "train/test.txt", "val/b.txt"),
        ("a.md b.md c.md eye-test.md training.md", {}, "a.md b.md c.md eye-test.md training.md", ""),
        ("dev/a.txt general/a.txt training/a.txt", {}, "dev/a.txt general/a.txt training/a.txt", ""),
        ("contest.txt strain.txt", {}, "contest.txt strain.txt", ""),
    ],
)
def test_splits_are_kept_apart(parts, names, keys, train, held_out):
    assert parts(names, **keys) == (train, held_out)


def test_what_is_left_out_is_named_and_counted(parts, tally):
    parts(f"{USUAL} cover.png")
    assert "Held out: valid.csv. Left out: test.csv." in " ".join(tally.notices())
    assert tally.dropped == {"files of other splits": 1, "files of other kinds": 1}


def test_data_eval_outranks_the_validation_split(parts, tmp_path, tally):
    assert parts(USUAL, eval=str(tmp_path / "test.csv")) == ("train.csv", "test.csv")
    assert "Left out: valid.csv." in tally.notices()[0]
    assert parts(USUAL, eval=str(tmp_path)) == ("train.csv", "valid.csv")


def test_a_split_that_is_not_there(parts):
    with pytest.raises(UserError, match=r"no split 'extra'. Set data\.eval_split to one of test, train, val"):
        parts(USUAL, eval_split="extra")
