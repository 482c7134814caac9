"""Training further reads the data as the run before did, unless the recipe says otherwise."""

import json
import re
from pathlib import Path

import pytest

import lorakit

END = "<|endoftext|>"
KEYS = {
    "system": "Sort it.",
    "prompt_template": "Ask Quuxley: {{ body }}",
    "completion_template": "{{ kind }}",
}
QUICK = {"train.max_steps": 1, "report.sample_tokens": 0, "report.metrics": []}


def table(count):
    return "body,kind\n" + "".join(f"the fox {n},{['blue', 'late'][n % 2]}\n" for n in range(count))


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "a.csv").write_text(table(20))
    data, chat = KEYS | {"system": "Sort it for Quuxley, 020 7946 0123."}, {"private_words": ["Quuxley"]}
    return lorakit.fit(
        folder / "a.csv", model={"name": tiny}, data=data, chat=chat, output=folder / "out", **QUICK
    )


def laid_out(question, answer):
    return f"Sort it for [private], [phone].\n\n{question}\n{answer}{END}"


def test_nothing_private_of_the_templates_is_in_a_file_that_leaves_the_run(first, tmp_path):
    merged = lorakit.merge(first.output, output=tmp_path / "merged").output
    files = [file for folder in (first.output, merged) for file in Path(folder).iterdir() if file.is_file()]
    assert [file for file in files if re.search(rb"Quuxley|7946 0123", file.read_bytes())] == []
    saved = json.loads(Path(merged, "lorakit.json").read_bytes())["template"]
    assert saved["row_keys"]["prompt_template"] == "Ask [private]: {{ body }}"


def test_the_templates_and_private_words_are_handed_down_twice(first, examples, write, tmp_path):
    expected = [laid_out("Ask [private]: to [private]", "blue")]
    seen = examples("body,kind\nto Quuxley,blue\n", "b.csv", model=first.output)
    assert seen.texts == expected and "data.prompt_template" in seen.told

    second = lorakit.fit(
        write(table(40), "grown.csv"), model={"name": first.output}, output=tmp_path / "out", **QUICK
    )
    assert examples("body,kind\nto Quuxley,blue\n", "b.csv", model=second.output).texts == expected
    assert lorakit.evaluate(second.output).seen_examples == 0
    assert lorakit.evaluate(second.output, tmp_path / "grown.csv", metrics=[]).seen_examples == 36


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("body,kind\nhi,blue\n", {"prompt_column": "body"}, laid_out("hi", "blue")),
        ("body,chosen,rejected\nhi,blue,late\n", {}, laid_out("Ask [private]: hi", "blue")),
        ("question,answer\nhi,blue\n", {}, laid_out("hi", "blue")),
        ("question,answer,system\nhi,blue,Own.\n", {}, f"Own.\n\nhi\nblue{END}"),
        ("body,kind\nhi,blue\n", {"format": "lines"}, f"{END}hi{END}"),
        ("text\nhi Quuxley\n", {}, f"{END}hi [private]{END}"),
    ],
)
def test_the_recipes_own_keys_win_and_other_data_takes_what_fits(first, examples, content, keys, expected):
    assert examples(content, "b.csv", model=first.output, **keys).texts == [expected]


def test_lines_stay_lines(trained, examples):
    content = "<Ann> hello\n<José> hi\n"
    assert len(examples(content, "b.txt", model=trained.output).rows) == 2
    assert len(examples(content, "b.txt").rows) == 1


def test_people_keep_their_names_and_need_not_all_be_there(tiny, examples, write, tmp_path):
    data = write("who,said\nAnn Lee,hi\nBo,ho\nSpam,buy\n", "a.csv")
    keys, chat = (
        {"speaker_column": "who", "text_column": "said"},
        {"rename": ["Ann Lee = Ann"], "leave_out": ["Spam"]},
    )
    output = lorakit.fit(
        data, model={"name": tiny}, data=keys, chat=chat, output=tmp_path / "out", **QUICK
    ).output
    assert examples("who,said\nAnn Lee,again\n", "b.csv", model=output).texts == [f"{END}<Ann> again{END}"]
