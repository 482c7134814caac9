"""The least that a platform must do. It is short enough to run under an emulator."""

import pytest

import lorakit
from tests.models import needs_int8
from tests.runs import NAMES, assert_same_weights, stop_in_step


@needs_int8
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_fit_resume_and_merge(work, capsys, quantize):
    settings = {"model.quantize": quantize, "train.precision": "auto", "train.lr": None, "tokens.add": NAMES}
    result = work.fit("unbroken", **settings)
    said = capsys.readouterr().err
    assert result.perplexity < result.base_perplexity
    assert "sparse head gradient" in said
    assert ("integer kernel" in said, "bitsandbytes" in said) == (quantize == "int8", False)
    stop_in_step(work, 2, **settings)
    work.fit(**settings)
    assert_same_weights(work.output, work.folder / "unbroken")
    assert lorakit.merge(work.output).max_logit_difference < 1e-3
