"""Fast LoRA fine-tuning of GPT-2 family models. The names below are the whole public API."""

from typing import TYPE_CHECKING, Any

from lorakit.commands.chat import chat
from lorakit.commands.compare import compare
from lorakit.commands.doctor import doctor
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

if TYPE_CHECKING:
    from lorakit.training.collator import PackingCollator, PaddingCollator

__all__ = [
    "PackingCollator",
    "PaddingCollator",
    "RunError",
    "UserError",
    "chat",
    "compare",
    "doctor",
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


def __getattr__(name: str) -> Any:
    """The collators need torch, which `import lorakit` does not."""
    if name not in ("PackingCollator", "PaddingCollator"):
        raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
    from lorakit.training import collator

    return getattr(collator, name)
