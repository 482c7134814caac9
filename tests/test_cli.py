import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from lorakit import UserError
from lorakit.cli import VERBS, main, parse
from tests.runs import python


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_help_needs_no_torch():
    script = f"""
import sys
from lorakit.cli import main
main(["--help"])
for verb in {list(VERBS)}:
    main([verb, "--help"])
assert not {{"torch", "transformers", "datasets", "huggingface_hub"}} & set(sys.modules)
"""
    output = python("-c", script)
    assert "--train.max_steps" in output
    assert "Optimizer steps." in output


def test_fit_shows_its_plan_and_progress_aside_and_prints_one_object(run, work):
    status, out, err = run("fit", "--train.max_steps", "2", work.recipe, "--json")
    result = json.loads(out)
    promised = "output steps tokens train_loss eval_loss perplexity tokens_per_second peak_memory_mb"
    assert (status, result["steps"]) == (0, 2)
    assert all(result[field] for field in promised.split())
    for label in ("model", "device", "precision", "fast paths", "parameters", "examples", "tokens", "steps"):
        assert re.search(f"^{label}  ", err, re.MULTILINE)
    assert re.search(r"^step 2/2  loss [\d.]+  [\d,]+ tokens/s  0 s left$", err, re.MULTILINE)


def test_the_other_verbs_print_their_promised_fields(run, trained, tmp_path):
    def fields(*arguments):
        return set(json.loads(run(*arguments, "--json")[1]))

    assert fields("eval", trained.output) >= {"loss", "perplexity", "bits_per_byte", "base_perplexity"}
    assert fields("generate", trained.output, "--prompt", "null", "--max_new_tokens", "2") == {"texts"}
    assert fields("merge", trained.output, "--output", tmp_path) >= {"output", "max_logit_difference"}
    assert fields("preview", trained.recipe) >= {"examples", "tokens", "target_tokens", "dropped"}


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("m", "merge mix"),
        ("fit --train.max_", "--train.max_steps --train.max_minutes"),
        ("fit a.yaml --model.quantize n", "none nf4"),
        ("merge a --overwrite --format g", "gguf gguf-lora"),
        ("fit reci", "recipe.yaml"),
    ],
)
def test_bash_completes_verbs_flags_choices_and_files(run, work, typed, offered):
    words = f"COMP_WORDS=(lorakit {typed}); COMP_CWORD={len(typed.split())}"
    script = f'{run("--print_completion", "bash")[1]}\n{words}; _shtab_lorakit; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=script, cwd=work.folder, capture_output=True, text=True, timeout=60)
    assert set(done.stdout.split()) == set(offered.split())


def test_the_schema_takes_the_shipped_recipes_and_refuses_mistakes(run):
    validator = jsonschema.Draft202012Validator(json.loads(run("--print_schema")[1]))
    recipes = sorted(Path(__file__).parents[1].glob("recipes/**/*.yaml"))
    for recipe in recipes:
        validator.validate(YAML(typ="safe").load(recipe))
    assert recipes
    assert validator.is_valid({"extends": "a.yaml", "train": None})
    for mistake in ({"trian": {}}, {"train": {"lr": 0}}, {"lora": {"variant": "x"}}, {"lora": {"r": 8}}):
        assert not validator.is_valid(mistake)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["fit", "recipe.yaml"], 1), (["no"], 2)])
def test_a_closed_pipe_is_no_success_for_a_run_that_it_cuts_short(work, arguments, status):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lorakit", *arguments]
    done = subprocess.run(command, stdout=writing, stderr=writing, cwd=work.folder, timeout=120)
    os.close(writing)
    assert done.returncode == status


def test_print_config_shows_flags_over_the_recipe_over_the_defaults(run, work):
    flags = ["--train.lr", "1e-4", "--tokens.add", '["[PAD]", "1"]', "--data.delimiter", "#"]
    flags += ["--train.optimizer", "Muon"]
    config = YAML(typ="safe").load(run("fit", work.recipe, *flags, "--print_config")[1])
    assert (config["train"]["lr"], config["train"]["batch_size"], config["lora"]["rank"]) == (1e-4, 4, 8)
    assert (config["tokens"]["add"], config["data"]["delimiter"]) == (["[PAD]", "1"], "#")
    assert config["train"]["optimizer"] == "muon"
    assert not work.output.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train.epoch 2", "Did you mean --train.epochs?"),
        ("--model gpt2", "Did you mean --model.name?"),
        ("--train.max_steps many", "train.max_steps must be a whole number, not 'many'."),
        ("--tokens.add [<a>] --tokens.add [<b>]", "--tokens.add is given twice"),
        ("--tokens.add+ a", "Did you mean --tokens.add?"),
        ("--train.lr -1", "train.lr must be above 0"),
        ("--data.train missing.txt", "missing.txt"),
        ("--data.train empty.txt", "empty.txt"),
        ("--data.max_length 2048", "the model's limit is 128"),
        ("--model.name ./nowhere", "no model folder"),
        ("--model.name someone/not-cached", "the Hub cannot be reached"),
        ("--lora.targets [lm_head]", "The head and the embeddings cannot be targets"),
        ("--lora.targets [c_atn]", "Did you mean attn.c_attn?"),
        ("--output empty.txt/out", "Cannot write to"),
        ("--output .", "holds README.md, which lorakit did not write"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_load(run, work, monkeypatch, flags, message):
    monkeypatch.chdir(work.folder)
    monkeypatch.setattr("lorakit.training.fit.build_model", lambda *_: pytest.fail("weights were loaded"))
    for name in ("empty.txt", "README.md"):
        Path(name).touch()
    status, out, err = run("fit", work.recipe, *flags.split())
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("lorakit: ")
    assert message in err.splitlines()[-1]
    assert not work.output.exists()


def test_debug_shows_the_traceback():
    with pytest.raises(UserError):
        main(["fit", "missing.yaml", "--debug"])


def test_an_unknown_verb_gets_a_suggestion(run):
    status, _, err = run("evaluate")
    assert status == 2
    assert "Did you mean eval?" in err


@pytest.mark.parametrize("typed", ["{{ a }}\\n{{ b }}", '"{{ a }}\\n{{ b }}"', "{{ a }}\n{{ b }}"])
def test_a_template_in_a_flag_is_read_as_in_a_recipe(typed):
    given = parse(["fit", "--data.prompt_template", typed])
    assert given["data.prompt_template"] == "{{ a }}\n{{ b }}"


def test_only_null_and_brackets_are_syntax_in_a_flag():
    given = parse(["fit", "--train.save_epochs", "null", "--data.system", "[x]", "--lora.targets", "[a, b]"])
    assert given == {
        "source": None,
        "train.save_epochs": None,
        "data.system": "[x]",
        "lora.targets": ["a", "b"],
    }


@pytest.mark.parametrize("text", ["null", "# hi", "[SEP]", "a: b", "{a}", "007", "yes", " a ", "", "- a"])
def test_a_prompt_stays_the_text_that_was_typed(text):
    assert parse(["generate", "m", "--prompt", text]) == {"model": "m", "prompt": text}
    assert parse(["fit", "--data.text_column", text])["data.text_column"] == (
        None if text == "null" else text
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate m --temprature 1", "Did you mean --temperature?"),
        ("generate m --top_p most", "top_p must be a number, not 'most'."),
        ("generate m --device gpu", "device must be one of auto, cpu, cuda, mps, not 'gpu'."),
        ("generate m --prompt two words", "words follows no flag"),
        ("mix a b", "mix needs --output."),
        ("merge", "merge needs ADAPTER."),
        ("preview a --records --examples", "not allowed with"),
        ("--versoin", "Did you mean --version?"),
    ],
)
def test_a_mistake_in_a_verbs_own_flags_is_named(run, arguments, message):
    status, out, err = run(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
