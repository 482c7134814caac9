"""Fast LoRA fine-tuning of GPT-2 family models. The names below are the whole public API."""

from lorakit.commands.chat import chat
from lorakit.commands.evaluate import evaluate
from lorakit.commands.fit import fit
from lorakit.commands.generate import generate
from lorakit.commands.init import init
from lorakit.commands.load import load
from lorakit.commands.merge import merge
from lorakit.commands.mix import mix
from lorakit.commands.preview import preview
from lorakit.commands.share import share
from lorakit.errors import RunError, UserError

__all__ = [
    "RunError",
    "UserError",
    "chat",
    "evaluate",
    "fit",
    "generate",
    "init",
    "load",
    "merge",
    "mix",
    "preview",
    "share",
]
