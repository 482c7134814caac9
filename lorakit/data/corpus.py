"""Data that is ready to train on."""

from dataclasses import dataclass

from lorakit.data.store import Examples
from lorakit.data.template import Template

__all__ = ["Corpus", "Examples"]


@dataclass(frozen=True, kw_only=True)
class Corpus:
    template: Template
    train: Examples
    eval: Examples | None
    max_length: int
    fingerprint: str
    """Depends on the ids, the masks and the split, and on nothing else."""
    dropped: dict[str, int]
    """What is neither trained on nor held out: reason to count."""
    notices: list[str]
    """Every guess, split, cut and overlap."""
    sample_prompts: list[str]
    cache_bytes: int
    longest: int
    """The tokens of the longest example, before any split."""
    duplicates: int
    """Training examples that repeat an earlier one."""
    overlap: int
    """Held-out examples that share a prompt, a line or a passage with the training data."""
