import json
import os

import pytest
import torch

import lorakit
from lorakit import UserError
from lorakit.console import harmless, showing_results
from lorakit.inference.generate import TextStream
from lorakit.inference.request import GenerationConfig
from lorakit.model.embeddings import rows_in_place
from tests.models import generate, lora_model
from tests.runs import NAMES, lines

PROMPTS = ["hello", "", "<Ann> the quick brown fox jumps over the lazy dog", "so we "]


@pytest.mark.parametrize("options", [{"temperature": 0, "repetition_penalty": 1.5}, {"temperature": 1}])
def test_many_prompts_give_what_each_gives_alone(trained, options):
    options = {"seed": 3, "max_new_tokens": 12, **options}
    alone = [lorakit.generate(trained.output, prompt, **options).texts[0] for prompt in PROMPTS]
    assert lorakit.generate(trained.output, prompts=PROMPTS, **options).texts == alone
    assert len(set(alone)) > 1


def test_greedy_text_equals_stock_generation_and_leaves_the_model_as_it_was(tiny):
    model = lora_model(tiny, new_tokens=40)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    prompt = [5, model.config.vocab_size - 1, model.config.vocab_size - 2]
    stock = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 3:]
    assert generate(model, [prompt], GenerationConfig(12), [0]) == [stock.tolist()]
    with rows_in_place(model):
        logits = model(torch.tensor([prompt])).logits
    assert torch.equal(logits, model(torch.tensor([prompt])).logits)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_seed_decides_the_text(tiny):
    texts = [
        lorakit.generate(tiny, "hi", seed=seed, max_new_tokens=10).texts[0] for seed in (1, 1, 2, None, None)
    ]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    ("words", "new", "message"), [(124, 20, "kept only the last 108"), (9, 500, "limit of 128")]
)
def test_the_context_limit_gives_a_notice_and_no_crash(tiny, capsys, words, new, message):
    result = lorakit.generate(tiny, prompts=["hi", " the" * words], max_new_tokens=new, temperature=0)
    assert all(result.texts)
    assert message in capsys.readouterr().err


@showing_results()
def test_names_with_accents_spaces_and_emoji_come_out_whole(work, capsys):
    work.write([f"hi {''.join(NAMES)} \x1b[2J"])
    work.fit(tokens={"add": NAMES}, train={"max_steps": 80, "save_epochs": None})
    assert lorakit.generate(work.output, "hi", temperature=0).texts == [f" {''.join(NAMES)} \x1b[2J"]
    assert capsys.readouterr().out == f" {''.join(NAMES)} \\x1b[2J\n"


def test_a_stream_shows_reasoning_only_once_there_is_some():
    pieces = []
    stream = TextStream(pieces.append)
    for text in ("<think>", "<think>\n", "<think>\nSo", "<think>\nSo far"):
        stream.show(text)
    assert pieces == ["<think>\nSo", " far"]


def test_prompts_come_from_a_file_as_notepad_saves_it(trained, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("hello\r\n\r\n<José>\r\n".encode("utf-16"))
    options = {"temperature": 0, "max_new_tokens": 4}
    expected = lorakit.generate(trained.output, prompts=["hello", "<José>"], **options)
    assert lorakit.generate(trained.output, prompts=tmp_path / "prompts.txt", **options) == expected


@pytest.mark.parametrize(
    "option", [{"temperature": -1}, {"max_new_tokens": 0}, {"top_p": 0}, {"num_beams": 0}, {"scale": 1e9}]
)
def test_options_out_of_range_are_named(tiny, option):
    with pytest.raises(UserError, match=next(iter(option))):
        lorakit.generate(tiny, lines()[0], **option)


@showing_results()
def test_beams_equal_stock_search_alone_or_together_and_streamed(trained, capsys):
    model, tokenizer = lorakit.load(trained.output, device="cpu")
    ids = tokenizer(tokenizer.eos_token + PROMPTS[0], return_tensors="pt").input_ids
    stock = model.generate(input_ids=ids, num_beams=3, max_new_tokens=8, do_sample=False)[
        0, ids.shape[1] :
    ].tolist()
    assert generate(model, ids.tolist(), GenerationConfig(8, num_beams=3), [tokenizer.eos_token_id]) == [
        [id_ for id_ in stock if id_ != tokenizer.eos_token_id]
    ]
    options = {"num_beams": 3, "max_new_tokens": 8}
    alone = [lorakit.generate(trained.output, prompt, **options).texts[0] for prompt in PROMPTS]
    assert capsys.readouterr().out == "".join(f"{harmless(text)}\n" for text in alone)
    assert lorakit.generate(trained.output, prompts=PROMPTS, **options).texts == alone
    assert lorakit.generate(trained.output, prompts=PROMPTS, temperature=0, max_new_tokens=8).texts != alone


def test_a_long_list_of_prompts_shows_its_progress(tiny, monkeypatch, capsys):
    monkeypatch.setattr("lorakit.inference.engine.MOST_RUNNING", 1)
    monkeypatch.setattr("lorakit.inference.generate._SECONDS_OF_SILENCE", 0)
    lorakit.generate(tiny, prompts=["a", "b"], max_new_tokens=1)
    assert capsys.readouterr().err.count("Answering: prompt 1/2") == 1


def answer_into(file, sorter, command):
    if command == "generate":
        return lorakit.generate(sorter.output, prompts=["1 fox", "2 dog"], output=file, max_new_tokens=2)
    return lorakit.evaluate(sorter.output, predictions=file)


@pytest.mark.parametrize("command", ["generate", "eval"])
@pytest.mark.parametrize("note", [{"checked": True}, {"prediction": "corrected"}])
def test_earlier_predictions_are_replaced_unless_they_were_annotated(sorter, tmp_path, command, note):
    file = tmp_path / "answers.jsonl"
    answer_into(file, sorter, command)
    answer_into(file, sorter, command)
    *others, last = file.read_text().splitlines()
    file.write_text(annotated := "\n".join([*others, json.dumps(json.loads(last) | note), ""]))
    with pytest.raises(UserError, match="exists already"):
        answer_into(file, sorter, command)
    assert file.read_text() == annotated


def test_predictions_that_are_annotated_while_the_model_answers_stay(sorter, tmp_path):
    file = tmp_path / "answers.jsonl"
    loaded = lorakit.load(sorter.output)
    loaded[0].get_input_embeddings().register_forward_hook(lambda *_: file.write_text("mine") and None)
    lorakit.generate(loaded, "1 fox", output=file, max_new_tokens=1)
    assert file.read_text() == "mine"
    assert json.loads((tmp_path / "answers.new.jsonl").read_bytes())["prompt"] == "1 fox"


def test_a_write_that_fails_keeps_the_earlier_predictions(sorter, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    file = tmp_path / "answers.jsonl"
    answer_into(file, sorter, "eval")
    earlier = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match="No space left"):
        answer_into(file, sorter, "generate")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {file.name: earlier}
