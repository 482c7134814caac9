"""What a plain fit needs of the package: few files, and none of the folders that plug in."""

import json
import os
import shutil
from pathlib import Path

import pytest

import lorakit
from lorakit.cli import main
from tests.runs import lines, python

PACKAGE = Path(lorakit.__file__).parent
MOST_FILES = 70

FILES_ENTERED = """
import inspect, json, os, sys
import datasets, peft, transformers.trainer  # They would take a minute to import under the profiler.
from torch.optim.optimizer import register_optimizer_step_post_hook

entered = set()

def report(*_):
    sys.setprofile(None)
    print(json.dumps(sorted(entered)), flush=True)
    os._exit(0)

def note(frame, event, argument):
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A function, and not the body of a module or a class.
        entered.add(frame.f_code.co_filename)

register_optimizer_step_post_hook(report)
sys.setprofile(note)
from lorakit.cli import main
main(sys.argv[1:])
"""


@pytest.fixture
def fit(tmp_path, tiny):
    """The arguments of a fit on 30 rows, on the defaults."""
    table = tmp_path / "rows.csv"
    table.write_text("prompt,completion\n" + "".join(f"{line},{line[::-1]}\n" for line in lines(30)))
    return ["fit", str(table), "--model.name", tiny, "--model.quantize", "none", "--output"]


@pytest.mark.slow
def test_a_fit_trains_without_the_folders_that_plug_in(fit, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "lorakit")
    for folder in ("fast", "chats", "export"):
        shutil.rmtree(tmp_path / "lorakit" / folder)
    # An editable install would find the deleted folders again, in the checkout.
    script = """
import runpy, sys
sys.meta_path = [finder for finder in sys.meta_path if "__editable__" not in str(finder)]
runpy.run_module("lorakit", run_name="__main__")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "LORAKIT_CACHE": str(tmp_path / "cache")}
    result = json.loads(python("-c", script, *fit, "out", "--json", cwd=tmp_path, env=environment))
    assert result["perplexity"] < result["base_perplexity"]
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_a_fit_enters_few_files_before_its_first_step_ends(fit, tmp_path):
    assert main([*fit, str(tmp_path / "to-warm-the-caches")]) == 0
    entered = map(Path, json.loads(python("-c", FILES_ENTERED, *fit, tmp_path / "out", cwd=PACKAGE.parent)))
    ours = [file.relative_to(PACKAGE).as_posix() for file in entered if file.is_relative_to(PACKAGE)]
    assert "training/trainer.py" in ours
    assert len(ours) <= MOST_FILES, " ".join(ours)


def test_every_folder_is_a_package():
    """The import rules of `make lint` pass over one that is not, and say nothing."""
    folders = {file.parent for file in PACKAGE.rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []


@pytest.mark.slow
def test_an_adapter_on_a_float_base_answers_without_importing_bitsandbytes(sorter):
    script = (
        "import sys, lorakit; lorakit.predict(sys.argv[1], ['1 fox']); print('bitsandbytes' in sys.modules)"
    )
    assert python("-c", script, sorter.output, cwd=PACKAGE.parent) == "False\n"


@pytest.mark.slow
def test_a_fit_spares_the_libraries_that_it_does_not_use_and_leaves_them_whole(fit, tmp_path):
    script = """
import sys
from lorakit.cli import main
assert main([*sys.argv[1:], "--train.max_steps", "1"]) == 0
assert not {"datasets", "pandas", "scipy.optimize", "scipy.linalg"} & {*sys.modules}

import transformers.trainer
from transformers.loss.loss_for_object_detection import linear_sum_assignment
assert linear_sum_assignment([[1, 0], [0, 1]])[1].tolist() == [1, 0]
from datasets.arrow_dataset import Dataset
assert transformers.trainer.datasets.Dataset is Dataset
import numba, numpy
assert numba.njit(lambda x: x @ x)(numpy.ones(3)) == 3
"""
    python("-c", script, *fit, tmp_path / "out", cwd=PACKAGE.parent)
