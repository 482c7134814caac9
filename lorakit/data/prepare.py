"""From a recipe's data section to a corpus."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.data.added_tokens import add_tokens, wanted_tokens
from lorakit.data.cache import Summary, tokenized
from lorakit.data.corpus import Corpus
from lorakit.data.holdout import choose_held_out, count_duplicates, count_overlap
from lorakit.data.reading import choose_format, empty_data
from lorakit.data.sample_prompts import sample_prompts
from lorakit.data.sources import Source, held_out_sources, training_sources
from lorakit.data.store import Examples
from lorakit.data.tally import Tally
from lorakit.data.template import Layout, Template
from lorakit.errors import UserError
from lorakit.recipe import DataSection, Format, TokensSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH: dict[Format, int] = {"text": 256, "chat": 256, "lines": 1024, "pairs": 1024}
_OVERLAP: dict[Format, str] = {
    "text": "Held-out blocks found to share a passage with the training data",
    "chat": "Held-out examples that are also in the training data",
    "lines": "Held-out examples that are also in the training data",
    "pairs": "Held-out examples whose prompt is also in the training data",
}


def prepare(
    data: DataSection,
    tokens: TokensSection,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    seed: int,
    position_limit: int | None,
    inherited_tokens: Sequence[str] = (),
) -> Corpus:
    """Read, tokenize, cache and split the data. The recipe's tokens are added to `tokenizer` in place."""
    tally = Tally()
    sources, eval_sources = training_sources(data, tally), held_out_sources(data, tally)
    format_ = choose_format(sources, data, tally)
    max_length = _max_length(data.max_length, format_, position_limit)
    added = wanted_tokens(tokens, data.encoding, tally)
    add_tokens(tokenizer, added)
    template = Template(tokenizer, Layout(format_, tuple(dict.fromkeys([*inherited_tokens, *added]))))

    train, summary = _load(sources, data, template, max_length, tally)
    notices, longest = summary.notices, summary.longest
    held_out: Examples | None
    if eval_sources:
        held_out, eval_summary = _load(eval_sources, data, template, max_length, tally)
        notices = notices + [
            f"Held-out data: {notice}" for notice in eval_summary.notices if notice not in notices
        ]
        longest = max(longest, eval_summary.longest)
    else:
        train, held_out = _split(train, data.eval_fraction, seed, format_, tally)

    if unused := [token for token in summary.unused_tokens if token in added]:
        shown = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
        tally.counted[f"Added tokens that never occur in the training data ({shown})"] = len(unused)
    duplicates = count_duplicates(train)
    overlap = count_overlap(train, held_out) if held_out else 0
    tally.counted["Training examples that repeat an earlier one, and were kept"] = duplicates
    tally.counted[f"{_OVERLAP[format_]}, which flatters the held-out loss"] = overlap
    parts = [train, held_out] if held_out else [train]
    return Corpus(
        template=template,
        train=train,
        eval=held_out,
        max_length=max_length,
        fingerprint=_fingerprint(parts),
        dropped=dict(tally.dropped),
        notices=[*tally.notices(), *notices],
        sample_prompts=sample_prompts(held_out or train, template) or sample_prompts(train, template),
        cache_bytes=sum(path.stat().st_size for path in {part.path for part in parts}),
        longest=max(longest, *(int(part.lengths.max()) for part in parts)),
        duplicates=duplicates,
        overlap=overlap,
    )


def prepare_held_out(data: DataSection, template: Template, *, max_length: int) -> tuple[Examples, list[str]]:
    """All of data.eval under a template that already exists, with the notices about it."""
    tally = Tally()
    data = replace(data, format=template.layout.format)
    if not (sources := held_out_sources(data, tally)):
        raise UserError("There is no held-out data. Name a file to evaluate on.")
    examples, summary = _load(sources, data, template, max_length, tally)
    return examples, [*tally.notices(), *summary.notices, *tally.drops()]


def _max_length(asked: int | None, format_: Format, limit: int | None) -> int:
    if asked and limit and asked > limit:
        raise UserError(
            f"data.max_length is {asked}, but the model's limit is {limit} positions. "
            f"Set it to {limit} or less; longer examples are split, not lost."
        )
    default = DEFAULT_MAX_LENGTH[format_]
    return asked or min(default, limit or default)


def _load(
    sources: Sequence[Source], data: DataSection, template: Template, max_length: int, tally: Tally
) -> tuple[Examples, Summary]:
    examples, summary = tokenized(sources, data, template, max_length)
    if not examples:
        raise empty_data(sources, summary.dropped)
    tally.dropped.update(summary.dropped)
    return examples, summary


def _split(
    examples: Examples, fraction: float, seed: int, format_: Format, tally: Tally
) -> tuple[Examples, Examples | None]:
    held = choose_held_out(examples, fraction, seed, running=format_ == "text")
    if held.any():
        how = "in one piece" if format_ == "text" else "at random"
        tally.remark(
            f"Held out {held.sum():,} of {len(held):,} examples, {how}. data.eval_fraction sets that."
        )
        return examples.select(~held), examples.select(held)
    if fraction:
        tally.remark("The data is too small or too alike to hold any out. All is trained on, none evaluated.")
    return examples, None


def _fingerprint(parts: Sequence[Examples]) -> str:
    digests = (hashlib.sha256(part.digests.tobytes()).digest() for part in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]
