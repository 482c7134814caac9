from pathlib import Path

import pytest

from lorakit import UserError
from lorakit.recipe_file import dump_recipe, load_recipe


@pytest.fixture
def load(tmp_path):
    def load(text, **settings):
        file = tmp_path / "mine.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(file, settings, needs_data=False)

    return load


def test_values_mean_what_their_key_declares(load):
    recipe = load(
        "train: {lr: 2e-4, epochs: 010, keep_best: no, save_epochs: null, warmup: .5}\n"
        "data: {text_column: no, prompt_column: 007, delimiter: '#'}\n"
        "tokens: {add: ['[PAD]', 1]}\n"
        "lora:\n"
    )
    train, data = recipe.train, recipe.data
    assert (train.lr, train.epochs, train.keep_best, train.save_epochs, train.warmup) == (
        2e-4,
        10,
        False,
        None,
        0.5,
    )
    assert (data.text_column, data.prompt_column, data.delimiter) == ("no", "007", "#")
    assert recipe.tokens.add == ["[PAD]", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: fast", "line 2: train.lr must be a number, not 'fast'"),
        ("train:\n  lr: nan", "line 2: train.lr must be above 0"),
        ("train:\n  lr: inf", "line 2: train.lr must be above 0"),
        ("train:\n  lr:", "line 2: train.lr has no value"),
        ("train:\n  seed: null", "line 2: train.seed must be a whole number"),
        ("train:\n  epochs: 1:30", "line 2: train.epochs must be a whole number"),
        ("train:\n  epochs: 0", "line 2: train.epochs must be at least 1, not 0"),
        ("data:\n  eval_fraction: 1", "line 2: data.eval_fraction must be at least 0 and below 1"),
        ("model:\n  quantize: 8bit", "line 2: model.quantize must be one of auto, none, int8, nf4"),
        ("train:\n  epoch: 2", "line 2: train.epoch is not a key. Did you mean train.epochs?"),
        ("train:\n  rank: 2", "Did you mean lora.rank?"),
        ("learning_rate: 2e-4", "Did you mean train.lr?"),
        ("trian: {}", "line 1: trian is not a key. Did you mean train?"),
        ("model: gpt2", "line 1: model is a section.* model.name"),
        ("train:\n  lr: 1\n  lr: 2", "line 3: train.lr is already given on line 2"),
        ("train:\n  lr: 1\ntrain:\n  seed: 2", "line 3: train is already given on line 1"),
        ("train:\n  lr: 1\ntrain.lr: 2", "line 3: train.lr is already given"),
        ("tokens:\n  add: [[PAD]]", "line 2: tokens.add is nested too deeply"),
        ("train: &a {lr: *a}", "line 1: train.lr is nested too deeply"),
        ("train:\n\tlr: 1", "line 2: not valid YAML"),
        (
            "chat:\n  private_words: Smith, Elm Street",
            "line 2: chat.private_words must be a list in brackets",
        ),
        ("%YAML 1.3\n---\ntrain:", "not a recipe"),
        ("just words", "consists of `key: value` lines"),
        ("extends: mine.yaml", "extends runs in a circle"),
        ("extends: other.yaml", "line 1: extends: no file other.yaml"),
        ("train: {method: full}\nmodel: {quantize: int8}", "line 2: model.quantize freezes"),
        ("scratch: {heads: 3}", "line 1: scratch.heads does not fit"),
        pytest.param("output: " + "[" * 600, "nested too deeply", id="deep"),
        pytest.param(
            f"report: {{prompts: [&a {'x' * 9000}{', *a' * 9000}]}}", "expands to more", id="aliases"
        ),
        pytest.param("#" * 2**21, "the limit of 1,048,576 bytes", id="large"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(load, text, message):
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize("value", [True, 1.5, [1]])
def test_python_values_are_checked_too(load, value):
    with pytest.raises(UserError, match=r"train\.epochs must be a whole number"):
        load("train:", train={"epochs": value})


def test_extends_merges_key_by_key_and_settings_win(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/base.yaml").write_text("data: {train: a.txt}\ntrain: {lr: 0.5, seed: 1, warmup: 0.3}")
    recipe = load("extends: base/base.yaml\ntrain: {seed: 2, warmup: 0.2}", **{"train.warmup": 0.1})
    assert (recipe.train.lr, recipe.train.seed, recipe.train.warmup) == (0.5, 2, 0.1)
    assert recipe.data.train == str(tmp_path / "base/a.txt")


def test_asking_for_epochs_lifts_an_inherited_max_steps(load):
    assert load("train: {max_steps: 5}", train={"epochs": 2}).train.max_steps is None
    assert load("train: {max_steps: 5, epochs: 2}").train.max_steps == 5


def test_paths_start_from_the_recipe_or_the_working_directory(load, tmp_path):
    (tmp_path / "my/model").mkdir(parents=True)
    recipe = load("model: {name: my/model}\ndata: {train: [data\\a.txt, owner/set]}", data={"eval": "b.txt"})
    assert recipe.model.name == str(tmp_path / "my/model")
    assert recipe.data.train == [str(tmp_path / "data/a.txt"), "owner/set"]
    assert recipe.data.eval == str(Path.cwd() / "b.txt")
    assert recipe.output == str(Path.cwd() / "adapters/mine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_by_notepad_reads_the_same(load, encoding):
    text = "# Zoë's café\ntokens:\n  add: ['<Zoë>']\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_a_recipe_pasted_from_a_web_page_reads_the_same(load):
    recipe = load("report:\xa0\n\xa0\xa0prompts:\n\xa0\xa0-\xa0a\xa0b\ntrain:\n\xa0 lr:\xa01")
    assert (recipe.report.prompts, recipe.train.lr) == (["a\xa0b"], 1)


def test_a_code_fence_and_the_case_of_a_choice_do_not_matter(load):
    recipe = load("```yaml\r\ntrain: {optimizer: AdamW}\r\ndata: {text_column: Text}\r\n```\r\n")
    assert (recipe.train.optimizer, recipe.data.text_column) == ("adamw", "Text")


def test_a_printed_recipe_reads_back_the_same(load):
    recipe = load("train: {lr: 1e-5}\nreport: {prompts: ['null', \"a\\nb\", '# no']}\ndata: {train: a.txt}")
    assert load(dump_recipe(recipe)) == recipe


def test_a_printed_recipe_means_the_same_in_yaml_1_1(load):
    lines = dump_recipe(load("train: {lr: 1e-5}\ndata: {text_column: no}")).splitlines()
    assert {"  lr: 1.0e-05", "  text_column: 'no'"} <= set(lines)


@pytest.mark.parametrize("version", ["1", "2", "null"])
def test_a_recipe_of_an_earlier_release_loads(load, version):
    assert load(f"data: {{version: {version}, train: a.txt}}").data.train.endswith("a.txt")
