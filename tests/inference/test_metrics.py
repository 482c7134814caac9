import json
from itertools import zip_longest

import numpy as np
import pytest
import sacrebleu
from scipy.stats import binomtest
from sklearn.metrics import f1_score

import lorakit
from lorakit.inference.metrics import chance_of, interval, scorer_for

SAID = ["the fox jumps over the dog", "a train is late", "hello"]
RIGHT = [
    ["the fox jumps over the lazy dog", "a fox jumps"],
    ["the train is late again"],
    ["hello", "hi", "hey"],
]


def score(name, predictions, references):
    return scorer_for(name, predictions, references).score(np.arange(len(predictions)))


@pytest.mark.parametrize(
    ("name", "predictions", "references", "expected"),
    [
        ("exact_match", ["a", "B", "c", "d."], [["a"], ["b"], ["x", "c"], ["d"]], 0.5),
        ("f1_macro", ["a", "a", "b", "junk"], [["a"], ["b"], ["b"], ["b"]], (2 / 3 + 1 / 2) / 2),
        ("rouge_l", ["один два три", "x"], [["один три"], ["y", "x"]], 0.9),
        ("valid_json", ['{"a": 1}', "{'a': 1}", "NaN", "[1] and"], [[""]] * 4, 0.25),
        ("bleu", SAID, RIGHT, sacrebleu.corpus_bleu(SAID, list(zip_longest(*RIGHT))).score),
        ("chrf", SAID, RIGHT, sacrebleu.corpus_chrf(SAID, list(zip_longest(*RIGHT))).score),
    ],
)
def test_a_metric_gives_the_known_value(name, predictions, references, expected):
    assert score(name, predictions, references) == pytest.approx(expected) and expected > 0


def test_few_prompts_give_a_wide_interval_even_if_all_are_right():
    def ends(right, count):
        return interval(
            scorer_for("exact_match", ["a"] * right + ["b"] * (count - right), [["a"]] * count), count
        )

    assert ends(24, 24) == pytest.approx([0.88, 1], abs=0.01)
    assert ends(12, 24) == pytest.approx([0.3, 0.7], abs=0.03)
    assert ends(500, 1000) == pytest.approx([0.47, 0.53], abs=0.005)


@pytest.mark.parametrize(
    ("tokenizer", "right", "near"),
    [
        ("zh", "明天上午我们在图书馆门口见面", "明天下午我们在图书馆门口见面"),
        ("char", "あしたは駅の前で会いましょう", "あしたは店の前で会いましょう"),
        ("char", "พรุ่งนี้เราเจอกันที่หน้าห้องสมุด", "วันนี้เราเจอกันที่หน้าห้องสมุด"),
        ("intl", "हम कल सुबह पुस्तकालय के सामने मिलेंगे।", "हम आज सुबह पुस्तकालय के सामने मिलेंगे।"),
        (
            "13a",
            "내일 아침에 우리는 도서관 정문 앞에서 만나요",
            "오늘 아침에 우리는 도서관 정문 앞에서 만나요",
        ),
    ],
)
def test_each_script_is_split_in_its_own_way(tokenizer, right, near):
    for name, perfect in {"bleu": 100, "bleu_uncased": 100, "rouge_l": 1}.items():
        assert score(name, [right], [[right]]) == pytest.approx(perfect)
        assert 0.6 * perfect < score(name, [near], [[right]]) < 0.95 * perfect
    assert (
        score("bleu", [near], [[right]]) == sacrebleu.corpus_bleu([near], [[right]], tokenize=tokenizer).score
    )
    assert f"tok:{tokenizer}|" in scorer_for("bleu", [near], [[right]]).settings


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("वह कल दिल्ली में मिला", "वाह काला दाल माली", 0),  # The same consonants, and no shared word.
        ("cafe\u0301 noir", "café noir", 1),
        ("我用Python写", "我用Pylons写", 0.75),
    ],
)
def test_rouge_keeps_words_whole(prediction, reference, expected):
    assert score("rouge_l", [prediction], [[reference]]) == pytest.approx(expected)


def test_eval_splits_the_answers_as_their_references_need(sorter):
    rows = [{"prompt": "7 fox fox", "completion": "fox 在门口"}]
    result = lorakit.evaluate(sorter.output, rows, metrics="bleu,rouge_l")
    assert "tok:zh|" in result.score_settings["bleu"]
    assert result.scores["rouge_l"] == pytest.approx(0.4)  # The model says "fox": one word of four.


@pytest.mark.parametrize(
    ("said", "right", "is_equal", "f1"),
    [
        ('{"b":[1.0,"é"],"a":null}', '{"a": null, "b": [1, "\\u00e9"]}', True, 1),
        ('{"a": true, "b": 0}', '{"a": 1, "b": false}', False, 0),
        ('{"a": "1"}', '{"a": 1}', False, 0),
        ('{"a": 9007199254740993.0}', '{"a": 9007199254740992}', False, 0),
        ('{"a": [2, 1, 1]}', '{"a": [1, 2]}', False, 0.8),
        ('{"a": {"b": 1}, "c": []}', '{"b": 1, "c": []}', False, 0.5),
        ('{"a": {}}', '{"a": []}', False, 0),
        ("{}", "{}", True, 1),
        ("no JSON", "no JSON", False, 0),
        ("[" * 5000, "1e99999999999999999999", False, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_is_compared_by_its_values(said, right, is_equal, f1):
    assert score("json_match", [said], [[right]]) == is_equal
    assert score("field_f1", [said], [[right]]) == pytest.approx(f1)


def test_field_f1_is_the_micro_f1_against_the_nearest_reference():
    said, right = np.random.default_rng(0).random((2, 30, 5)) < 0.6

    def texts(rows):
        return [json.dumps({"name": "f"} | {str(key): "x" for key in np.flatnonzero(row)}) for row in rows]

    expected = f1_score(*(np.c_[rows, np.ones(30)] for rows in (right, said)), average="micro")
    references = [['{"other": 1}', text] for text in texts(right)]
    assert score("field_f1", texts(said), references) == pytest.approx(expected)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (3, 0), (9, 1), (12, 8)])
def test_the_paired_test_is_the_sign_test_for_an_accuracy(gained, lost):
    before, after = "b" * gained + "a" * lost + "ab" * 20, "a" * gained + "b" * lost + "ab" * 20
    exact = binomtest(gained, gained + lost).pvalue if gained else 1
    assert chance_of("exact_match", before, after, [["a"]] * len(after)) == pytest.approx(exact, rel=0.35)
