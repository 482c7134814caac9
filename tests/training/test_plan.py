import itertools
import re
from dataclasses import replace

import lorakit
from lorakit.recipe import TrainSection
from lorakit.training.plan import few_steps


def test_defaults_on_small_data_say_how_few_steps_they_make(save_random_model, tmp_path, capsys):
    data = tmp_path / "lines.txt"
    data.write_text("".join(f"line {n}\n" for n in range(40)))
    model = save_random_model("gpt2", n_layer=1, n_embd=16, n_head=1)
    settings = {"model.name": model, "data.format": "lines", "report.sample_tokens": 0}
    assert lorakit.fit(data, output=tmp_path / "out", **settings).steps == 9
    said = capsys.readouterr().err
    assert "With 36 examples, this run has only 9 optimizer steps" in said
    assert "set train.batch_size to 2." in said


def test_the_advice_gives_enough_steps_and_is_given_only_when_they_are_few():
    def steps(train, examples):
        return train.epochs * -(-examples // train.batch_size)

    for examples, batch_size, epochs in itertools.product(range(1, 300), (1, 2, 16, 64), (1, 3, 20)):
        train = TrainSection(batch_size=batch_size, epochs=epochs)
        advice = few_steps(train, examples) or ""
        assert bool(advice) == (steps(train, examples) < 50)
        changes = {key: int(value) for key, value in re.findall(r"train\.(\w+) to (\d+)", advice)}
        assert steps(replace(train, **changes), examples) >= 50


def test_a_number_of_steps_that_was_asked_for_is_not_questioned():
    assert few_steps(TrainSection(max_steps=2), examples=5) is None
