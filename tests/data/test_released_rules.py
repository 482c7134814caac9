"""Where today's rules give other tokens than those of 72d5ac1, its runs still get their own."""

import json
from pathlib import Path

import datasets
import pytest
from transformers import AutoTokenizer

from lorakit.adapter.manifest import Manifest
from lorakit.compat import tokenize_again
from lorakit.data.template import TemplateConfig
from lorakit.recipe_file import load_recipe
from tests.reading import zipped

MODEL = Path(__file__).parents[1] / "fixtures/v2/instruct"
# The fingerprints that its `prepare` gave for the cases below.
RELEASED = {
    "tools": "79b84c8c171ffbb4441623742997d9a7",
    "labels": "4d6bd839df16c7cd235ff0d9db379020",
    "weights": "390400ed4328170bd0edc678d79a2ac4",
    "mixed": "853fb6c89f56526cbe310c82d0666579",
    "implied": "b5ee322c8cf2be3c1c42dd97cb1ccf29",
    "zipped": "07c280f12d51dedbe140f45012a517f7",
    "transcript": "6db705f06a408c14f8cf7da7b5fde7df",
    "no header": "2fdec5465e444e1f5b619c41e66b82a3",
    "class names": "9e4ed7db732650f982f2386a3b162e09",
    "nulls": "b0291c5f69aee80061fbcc58703776c6",
    "hidden": "16a90c31d42c4574a44d62f5e0f4b915",
    "category": "0f76058347b167a50ddf9464aab92885",
    "rating": "0f76058347b167a50ddf9464aab92885",
    "schema": "66f32e3e7c68442f9c1b8d9abfa3f955",
    "intent": "1b78c48d7ea87e6b354b34ca87cdecfc",
}
USER, ANSWER = {"role": "user", "content": "mail ann@example.org"}, {"role": "assistant", "content": "no"}
TALKS = [{"messages": [USER | {"content": f"{n} ann@example.org"}, ANSWER]} for n in range(12)]
CALL = {"role": "assistant", "tool_calls": [{"name": "dial", "arguments": {"to": 2025550143}}]}
CASES = {
    "tools": ([{"messages": [USER, CALL], "tools": [{"name": "ann@example.org"}]}], {"chat.scrub": True}),
    "labels": ([{"prompt": f"{n}", "completion": ["yes", "Yes", "no"][n % 3]} for n in range(12)], {}),
    "weights": (
        [{"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER, USER, CALL]}],
        {"chat.rename": ["user = user"]},
    ),
    "mixed": ([{"prompt": f"{n}", "completion": "a", "rejected": "" if n else "b"} for n in range(12)], {}),
    "implied": ([{"chosen": "几点？九点", "rejected": "几点？不知道"}], {}),
    "zipped": (TALKS, {}),
    "transcript": ([{"sender": "Ann", "text": "ann@example.org"}], {"data.format": "lines"}),
    "no header": (
        [],
        {"data.prompt_template": "{{ row | dictsort }}", "data.completion_template": "{{ row | length }}"},
    ),
    "class names": ([{"prompt": f"{n}", "completion": n % 2} for n in range(12)], {}),
    "nulls": (
        [{"prompt": "a", "to": {"x": 1}}, {"prompt": "b", "to": {"y": 2}}],
        {"data.completion_template": "{{ to }}"},
    ),
    "hidden": ([], {}),
    "category": ([{"text": f"the fox {n}", "category": "ab"[n % 2]} for n in range(12)], {}),
    "rating": ([{"text": f"the fox {n}", "rating": n % 2} for n in range(12)], {}),
    "schema": ([{"question": f"{n}", "schema": "t (a)", "answer": "a"} for n in range(12)], {}),
    "intent": (
        [{"speaker": "ab"[n % 2], "text": f"the fox {n}", "intent": "xy"[n % 2]} for n in range(12)],
        {},
    ),
}
CONFIGS = dict.fromkeys(["transcript", "category", "rating"], TemplateConfig("lines")) | {
    "intent": TemplateConfig("chat", ("<a>", "<b>"), speakers=("a", "b")),
    "schema": TemplateConfig("pairs", turns="rendered"),
}


def written(name, folder):
    if name == "no header":
        (folder / "a.csv").write_text("".join(f"Is {n} odd?,{n % 2}\n" for n in range(12)))
        return folder / "a.csv"
    if name == "class names":
        labels = datasets.ClassLabel(names=["even", "odd"])
        datasets.Dataset.from_list(CASES[name][0]).cast_column("completion", labels).save_to_disk(
            folder / "a"
        )
        return folder / "a"
    if name == "nulls":
        datasets.Dataset.from_list(CASES[name][0]).to_parquet(folder / "a.parquet")
        return folder / "a.parquet"
    if name == "hidden":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in (["prompt", "completion"], ["a", "b"], ["c", "d"]):
            book.active.append(row)
        book.active.row_dimensions[2].hidden = True
        book.save(folder / "a.xlsx")
        return folder / "a.xlsx"
    text = "".join(json.dumps(row) + "\n" for row in CASES[name][0])
    file = folder / ("a.zip" if name == "zipped" else "a.jsonl")
    file.write_bytes(zipped({"a.jsonl": text}) if name == "zipped" else text.encode())
    return file


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_are_made_again(name, tmp_path):
    recipe = load_recipe(written(name, tmp_path), CASES[name][1] | {"data.max_length": 256})
    config = CONFIGS.get(name, TemplateConfig("chat", turns="rendered"))
    run = Manifest(None, config, data_fingerprint=RELEASED[name])
    data = tokenize_again(recipe, AutoTokenizer.from_pretrained(MODEL), run, {}, [])
    assert data and data.fingerprint == RELEASED[name]
