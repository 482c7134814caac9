"""Data that is ready to train on."""

from dataclasses import dataclass

from lorakit.data.cache import Summary
from lorakit.data.store import Examples
from lorakit.data.template import Template

__all__ = ["ChatFacts", "Corpus", "Examples", "Parts"]


@dataclass(frozen=True, kw_only=True)
class ChatFacts:
    """What was understood from the exports. It is cached, so it tells of the messages after scrubbing."""

    apps: list[str]
    chats: int
    conversations: int
    first: str | None
    """The time of the first message, in ISO 8601."""
    last: str | None
    speakers: dict[str, int]
    """Messages per person, the most talkative first."""
    frequent_lines: dict[str, int]
    replaced: dict[str, int] | None
    """Private values by kind. None if scrubbing is off."""


@dataclass(frozen=True)
class Parts:
    """Data that is tokenized and split, and not yet checked for repeats."""

    template: Template
    train: Examples
    held_out: Examples | None
    sample_prompts: list[str]
    summary: Summary
    chat: ChatFacts | None = None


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
    chat: ChatFacts | None = None
