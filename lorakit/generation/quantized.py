"""A quantized model to generate with. It passes the same gate as one that is trained."""

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from lorakit.data.template import Template
from lorakit.errors import UserError
from lorakit.model.patches import GENERATION_PATCHES
from lorakit.model.patches.check import sample_rows
from lorakit.model.patches.gate import Gate, Load
from lorakit.model.quantize import uses_int8_kernel
from lorakit.recipe import Quantize
from lorakit.system.hardware import Hardware

# Not the prompts: they may be empty, and a model should pass or fail whatever it is asked.
_PROBES = (
    "The train left the station at nine, and by noon it had crossed the river and reached the hills.",
    "Could you tell me how much this costs? I would like to pay for it before the shop closes.",
    "Mix the flour with two eggs and a little milk, then let the dough rest for half an hour.",
)


@torch.no_grad()
def load_quantized(
    load: Load, template: Template, hardware: Hardware, quantize: Quantize
) -> PeftModel | PreTrainedModel:
    gate = Gate(load, sample_rows(template.tokenizer.encode(_PROBES)))
    names = list(GENERATION_PATCHES) if uses_int8_kernel(quantize, hardware) else []
    verdict = gate.judge(hardware, quantize, names)
    if verdict.refusal:
        raise UserError(
            f"{quantize} does not suit this model: against fp32, it moves {verdict.deviation}. "
            "Leave --quantize out."
        )
    return gate.build(hardware, quantize, verdict.patches).model
