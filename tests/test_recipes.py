import json
from pathlib import Path

import pytest

import lorakit
from lorakit.recipe_file import load_recipe
from lorakit.training.plan import few_steps
from scripts import snips

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.fixture(scope="module")
def long_model(save_random_model):
    return save_random_model("gpt2", n_layer=1, n_embd=16, n_head=1, n_positions=1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", sorted(RECIPES.rglob("*.yaml")), ids=lambda path: str(path.relative_to(RECIPES))
)
def test_a_shipped_recipe_trains_and_its_output_generates(recipe, long_model, tmp_path):
    settings = {"model.name": long_model, "train.max_steps": 2, "report.sample_tokens": 2}
    if not Path(load_recipe(recipe, {}).data.train).is_absolute():
        table = tmp_path / "as-on-the-hub.tsv"
        table.write_text("Prompt\tNote\n" + "".join(f"a painting of {n} cats\t\n" for n in range(60)))
        settings["data.train"] = table
    elif recipe.parent.name == "published":
        settings["data.train"] = RECIPES / "data/restaurants.csv"
    result = lorakit.fit(recipe, output=tmp_path / "out", **settings)
    assert result.steps == 2
    assert result.perplexity < result.base_perplexity
    assert len(lorakit.generate(result.output, max_new_tokens=2).texts) == 1


@pytest.mark.parametrize("name", ["classify", "demo", "gpt2-large-dms"])
def test_the_recipes_in_the_readme_have_enough_steps(name):
    recipe = load_recipe(RECIPES / f"{name}.yaml", {})
    text = Path(recipe.data.train).read_text("utf-8")
    if recipe.data.format == "text":
        examples = len(text.split()) // recipe.data.max_length  # Every word is at least one token.
    else:
        examples = int((text.count("\n") - 1) * (1 - recipe.data.eval_fraction))
    assert not recipe.train.epochs or few_steps(recipe.train, examples) is None


def test_tagged_words_become_function_calls(tmp_path):
    files = {
        "seq.in": "play  old rain or sun \n",
        "seq.out": "O B-track I-track O B-track \n",
        "label": "Play\n",
    }
    for split in ("train", "dev", "test"):
        (tmp_path / split).mkdir()
        for name, text in files.items():
            (tmp_path / split / name).write_text(text)
    snips.main(tmp_path, tmp_path / "calls")
    assert json.loads((tmp_path / "calls/dev.jsonl").read_text()) == {
        "prompt": "play old rain or sun",
        "completion": '{"name": "Play", "arguments": {"track": ["old rain", "sun"]}}',
    }
