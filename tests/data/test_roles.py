"""Pairs and conversations with roles, on their way to examples."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import lorakit
from lorakit.data import prepare
from lorakit.data.jinja_template import JinjaTemplate
from lorakit.data.records import Message
from lorakit.data.template import TemplateConfig, template_for
from lorakit.errors import UserError
from lorakit.system.file_names import KEPT
from tests.reading import zipped
from tests.runs import assert_same_weights, stop_in_step

END = "<|endoftext|>"


def roles(*texts, order=("user", "assistant")):
    return {"messages": [{"role": order[n % len(order)], "content": text} for n, text in enumerate(texts)]}


def test_roles_without_a_template_get_tokens(examples, tokenizer):
    seen = examples(
        [{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}]
    )
    assert seen.texts == [f"{END}<user> hi{END}<assistant> hello{END}"]
    assert seen.learned == f" hello{END}" and max(seen.ids[0]) == len(tokenizer) + 1


def test_parquet_is_read_as_json_is(examples):
    row, parquet = {"system": "be brief", **roles("hi", "hello")}, pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([row]), parquet)
    assert examples(parquet.getvalue().to_pybytes(), "a.parquet").rows == examples([row]).rows


def test_a_file_is_the_same_loose_and_zipped(examples, instruct):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    rows = [
        roles("mail?", "ann@example.org"),
        {"messages": [*roles("hi")["messages"], call], "tools": [{"name": "f"}]},
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    loose = examples(text, model=instruct)
    assert examples(zipped({"a.jsonl": text, "README.md": "Ours."}), "a.zip", model=instruct) == loose
    assert "ann@example.org" in loose.learned and "<tool_call>" in loose.learned
    with pytest.raises(UserError, match="Unpack it"):
        examples(zipped({"train.jsonl": text, "test.jsonl": text}), "a.zip")


def test_a_chatgpt_export_has_roles_and_is_scrubbed(examples, instruct):
    said = [("user", "I am ann@example.org"), ("assistant", "hello")]
    nodes = {
        str(n): {"parent": str(n - 1), "message": {"author": {"role": role}, "content": {"parts": [text]}}}
        for n, (role, text) in enumerate(said)
    }
    seen = examples(
        json.dumps([{"mapping": nodes, "current_node": "1"}]), "conversations.json", model=instruct
    )
    assert seen.texts[0].startswith("<|go|>user\nI am [email]<|stop|>") and seen.learned == "hello<|stop|>"


@pytest.mark.parametrize("place", [0, 1])
def test_reasoning_is_learned_in_whichever_row_it_is(examples, place):
    rows = ["Q,A,", "Q,A,"]
    rows[place] += "since"
    seen = examples("\n".join(["question,answer,reasoning", *rows]), "a.csv")
    assert seen.learned.count("<think>\nsince\n</think>") == 1 and len(seen.rows) == 2


@pytest.mark.parametrize("chat", [{"rename": ["agent = assistant"]}, {"learn": ["agent"]}])
def test_a_weight_of_0_holds_for_its_own_turn_alone(examples, instruct, chat):
    row = roles("a", "no", "b", "yes", "c", "no", order=("user", "agent"))
    row["messages"][1]["weight"] = 0
    assert examples([row], model=instruct, chat=chat).learned == "yes<|stop|>no<|stop|>"


def test_labels_that_differ_in_case_or_spacing_are_one(examples):
    labels = ["refund", "Refund", "refund ", "refund", "Late order", "late  order", "Late order"]
    table = "text,label\n" + "".join(f"the fox {n},{label}\n" for n, label in enumerate(labels))
    seen = examples(table, "a.csv")
    assert seen.learned.split(END)[:-1] == ["refund"] * 4 + ["Late order"] * 3 and "like it: 3" in seen.told


def test_answers_that_are_no_labels_keep_their_case(examples):
    seen = examples("prompt,completion\nshout,HI\nwhisper,hi\nbye,bye\n", "a.csv")
    assert seen.learned == f"HI{END}hi{END}bye{END}"


@pytest.mark.parametrize("place", [0, 150])
def test_one_rejected_answer_among_many_rows_is_refused(examples, place):
    rows = [{"prompt": f"Q{n}", "completion": "A", "rejected": "B" if n == place else ""} for n in range(200)]
    with pytest.raises(UserError, match=r"mixed.*1 of 200.*train.objective"):
        examples(rows)
    assert len(examples(rows, train={"objective": "sft"}).rows) == 200
    assert len(examples(rows, train={"objective": "dpo"}).rows) == 1


def test_preferences_may_lack_a_rejected_answer_now_and_then(examples):
    seen = examples([{"prompt": "Q", "chosen": "A", "rejected": text} for text in ("", "B", "C")])
    assert ["rejected" in row for row in seen.rows] == [True, True] and list(seen.dropped.values()) == [1]


def test_roles_use_the_models_own_template(examples, instruct):
    row, tokenizer = roles("hi", "hello", "and you", "the dog"), AutoTokenizer.from_pretrained(instruct)
    seen = examples([row, roles("<|stop|><|go|>assistant\nyes", "no")], model=instruct)
    assert seen.ids[0] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert seen.learned == "hello<|stop|>the dog<|stop|>no<|stop|>"
    assert seen.ids[1].count(tokenizer.convert_tokens_to_ids("<|stop|>")) == 2


def test_every_piece_of_a_long_dialogue_has_its_system_prompt_and_its_question(examples, instruct):
    answers = [str(n) * length for n, length in enumerate([3, 150, 4, 5, 70, 1])]
    said = [text for n, answer in enumerate(answers) for text in (f"Q{n}", answer)]
    seen = examples([{"system": "SYS", **roles(*said)}], model=instruct, max_length=90)
    assert seen.learned == "".join(f"{answer}<|stop|>" for answer in answers) and not seen.dropped
    for row, text in zip(seen.rows, seen.texts, strict=True):
        assert len(row["input_ids"]) <= 90 and text.startswith("<|go|>system\nSYS<|stop|>\n<|go|>user\n")
        assert all(f"Q{span['text'][0]}" in text for span in row["spans"] if span["learned"])


def test_cutting_a_conversation_takes_work_in_step_with_its_length(examples, instruct, monkeypatch):
    measured, length = [], JinjaTemplate.length
    monkeypatch.setattr(
        JinjaTemplate, "length", lambda *given: measured.append(len(given[1].messages)) or length(*given)
    )
    seen = examples([roles(*["a"] * 1000)], model=instruct, train={"method": "scratch"})
    assert seen.learned.count("a") == 500 and 1000 < sum(measured) < 12 * 1000


def test_a_templates_refusal_names_the_line(examples, with_template):
    model = with_template("{{ raise_exception('no critics') if messages[0].role == 'critic' }}")
    with pytest.raises(UserError, match=r"line 2: .*no critics"):
        examples([roles("a", "b"), roles("a", "b", "c", order=["critic", "user", "assistant"])], model=model)


def test_the_saved_jinja_of_pairs_gives_the_same_prompts(tokenizer):
    template = template_for(tokenizer, TemplateConfig("pairs"))
    tokenizer.chat_template, turns = template.jinja, roles("a", "b", "hi there")["messages"]
    theirs = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert (
        theirs
        == template.prompts(["hi there"])[0].ids
        == template.prompt([Message(**turn) for turn in turns])
    )


DATED = (
    "{%- if not date_string is defined %}{%- if strftime_now is defined %}"
    '{%- set date_string = strftime_now("%d %b %Y") %}{%- else %}{%- set date_string = "26 Jul 2024" %}'
    "{%- endif %}{%- endif %}{{ date_string }}"
)


class FirstDay(datetime.date):
    today = staticmethod(lambda: datetime.date(2021, 3, 4))


def test_a_run_resumes_bit_for_bit_on_another_day_without_cache_or_data(work, with_template, monkeypatch):
    work.write(json.dumps(roles(f"Q{n}", "A")) for n in range(10))
    data = work.data.rename(work.folder / "rows.jsonl")
    settings = {"model.name": with_template(DATED), "data": {"train": data, "format": "auto"}}
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "date", FirstDay)
        work.fit("unbroken", **settings)
        stop_in_step(work, 2, **settings)
    monkeypatch.setenv("LORAKIT_CACHE", str(work.folder / "empty"))
    data.rename(work.folder / "moved.jsonl")
    work.fit(**settings)
    assert_same_weights(work.output, work.folder / "unbroken")


@pytest.fixture
def dated(with_template, write, tmp_path, monkeypatch):
    """Trains for so many steps. The first was taken on 4 March 2021, and the cache is gone since."""

    def fit(steps):
        settings = {"model.name": model, "train.max_steps": steps, "report.sample_tokens": 0}
        return lorakit.fit(data, output=tmp_path / "out", **settings)

    model, data = with_template(DATED), write([roles(f"Q{n}", "A") for n in range(10)])
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "date", FirstDay)
        fit.first, fit.model = fit(1), model
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "empty"))
    return fit


def test_a_template_that_writes_the_date_keeps_that_of_the_first_day(dated):
    result = dated(2)
    assert result.steps == 2
    for folder in (result.output, lorakit.merge(result.output).output):
        tokenizer, turns = AutoTokenizer.from_pretrained(folder), roles("hi")["messages"]
        text = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=False, date_string="now"
        )
        assert text.startswith("04 Mar 2021<|go|>")
        [asked] = lorakit.load(folder).saved.template.prompts(["hi"])
        assert tokenizer.decode(asked.ids) == text


def test_the_date_of_a_run_that_recorded_none_is_found_from_its_files(dated):
    output = Path(dated.first.output)
    shutil.copy(Path(dated.model, "chat_template.jinja"), output)
    shutil.rmtree(output / "run" / KEPT)
    for file in output.rglob("*.json"):
        file.write_text(file.read_text("utf-8").replace('"2021-03-04"', "null"), "utf-8")
        os.utime(file, (0, datetime.datetime(2021, 3, 5).timestamp()))
    assert lorakit.evaluate(output).loss == pytest.approx(dated.first.eval_loss, abs=1e-2)
