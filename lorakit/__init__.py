"""Fast LoRA fine-tuning of small language models. The names below are the whole public API."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from lorakit.console import show_notices
from lorakit.errors import RunError, UserError

if TYPE_CHECKING:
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
    from lorakit.commands.predict import predict
    from lorakit.commands.preview import preview
    from lorakit.commands.serve import serve
    from lorakit.commands.share import share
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
    "predict",
    "preview",
    "serve",
    "share",
]

show_notices()


def __getattr__(name: str) -> Any:
    """A name is imported on first use: a program needs few commands, and the collators need torch."""
    if name not in __all__:
        raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
    module = "training.collator" if name.endswith("Collator") else f"commands.{name}"
    return resolve_name(f"lorakit.{module}:{name}")


def __dir__() -> list[str]:
    return __all__
