"""From a recipe's data section to a corpus."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.data.cache import Summary, tokenized
from lorakit.data.chat_examples import ChatEncoding
from lorakit.data.corpus import Corpus, Parts
from lorakit.data.holdout import choose_held_out, count_duplicates, count_overlap
from lorakit.data.reading import choose_format, empty_data
from lorakit.data.sample_prompts import sample_prompts
from lorakit.data.sources.opening import Source, held_out_sources, training_sources
from lorakit.data.store import Examples
from lorakit.data.tally import Tally
from lorakit.data.template import Layout, Template
from lorakit.data.tokens import add_tokens, wanted_tokens
from lorakit.errors import UserError
from lorakit.recipe.keys import ChatSection, DataSection, Format, Recipe, TokensSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH: dict[Format, int] = {"text": 256, "chat": 256, "lines": 1024, "pairs": 1024}
_OVERLAP: dict[Format, str] = {
    "text": "Held-out blocks found to share a passage with the training data",
    "chat": "Held-out examples that are also in the training data",
    "lines": "Held-out examples that are also in the training data",
    "pairs": "Held-out examples whose prompt is also in the training data",
}


def prepare_recipe(
    recipe: Recipe, tokenizer: "PreTrainedTokenizerBase", model_limit: int | None, inherited: Layout | None
) -> Corpus:
    """What `fit` trains on and `preview` shows. A model from scratch has a position limit of its own."""
    return prepare(
        recipe.data,
        recipe.tokens,
        tokenizer,
        seed=recipe.train.seed,
        position_limit=recipe.scratch.context if recipe.train.method == "scratch" else model_limit,
        chat=recipe.chat,
        inherited=inherited,
    )


def prepare(
    data: DataSection,
    tokens: TokensSection,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    seed: int,
    position_limit: int | None,
    chat: ChatSection | None = None,
    inherited: Layout | None = None,
    trained: bool = False,
) -> Corpus:
    """Read, tokenize, cache and split the data. New tokens are added to `tokenizer` in place.

    `inherited` is the layout of the model that the data is for. If that is `trained`, no speaker is added.
    """
    tally, chat, inherited = Tally(), chat or ChatSection(), inherited or Layout()
    sources = training_sources(data, tally)
    format_ = choose_format(sources, data, tally)
    if format_ == "chat":
        data = replace(data, format="chat")
    elif replace(chat, scrub=True) != ChatSection():
        raise UserError(
            f"The data is read as {format_}, where the chat section would hide or change nothing. "
            "Set data.format to chat, or remove the section."
        )
    eval_sources = held_out_sources(data, tally)
    max_length = _max_length(data.max_length, format_, position_limit)
    added = wanted_tokens(tokens, data.encoding, tally)
    add_tokens(tokenizer, added)
    layout = Layout(format_, tuple(dict.fromkeys([*inherited.tokens, *added])))

    if format_ == "chat":
        layout = replace(layout, speakers=inherited.speakers)
        parts = ChatEncoding(
            sources, eval_sources, data, chat, tokenizer, layout, max_length, trained
        ).parts()
        tally.dropped.update(parts.summary.dropped)
    else:
        parts = _parts(sources, eval_sources, data, Template(tokenizer, layout), max_length, seed, tally)
    train, held_out, summary = parts.train, parts.held_out, parts.summary

    if unused := [token for token in summary.unused_tokens if token in added]:
        shown = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
        tally.counted[f"Added tokens that never occur in the training data ({shown})"] = len(unused)
    duplicates = count_duplicates(train)
    overlap = count_overlap(train, held_out) if held_out else 0
    tally.counted["Training examples that repeat an earlier one, and were kept"] = duplicates
    tally.counted[f"{_OVERLAP[format_]}, which flatters the held-out loss"] = overlap
    both = [train, held_out] if held_out else [train]
    return Corpus(
        template=parts.template,
        train=train,
        eval=held_out,
        max_length=max_length,
        fingerprint=_fingerprint(both),
        dropped=dict(tally.dropped),
        notices=[*tally.notices(), *summary.notices],
        sample_prompts=parts.sample_prompts,
        cache_bytes=sum(path.stat().st_size for path in {part.path for part in both}),
        longest=max(summary.longest, *(int(part.lengths.max()) for part in both)),
        duplicates=duplicates,
        overlap=overlap,
        chat=parts.chat,
    )


def _parts(
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
    data: DataSection,
    template: Template,
    max_length: int,
    seed: int,
    tally: Tally,
) -> Parts:
    train, summary = _load(sources, data, template, max_length, tally)
    held_out: Examples | None
    if eval_sources:
        held_out, theirs = _load(eval_sources, data, template, max_length, tally)
        notices = [f"Held-out data: {notice}" for notice in theirs.notices if notice not in summary.notices]
        summary = replace(
            summary, notices=summary.notices + notices, longest=max(summary.longest, theirs.longest)
        )
    else:
        train, held_out = _split(train, data.eval_fraction, seed, template.layout.format, tally)
    prompts = sample_prompts(held_out or train, template) or sample_prompts(train, template)
    return Parts(template, train, held_out, prompts, summary)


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
