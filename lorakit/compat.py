"""The one door for what earlier releases stored. Nothing else knows of format versions 1 and 2.

Their manifests and states are upgraded as they are read. Their runs kept no tokens, so those are made once
more, and count only if they have the fingerprint that the run recorded.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lorakit.data import columns, cutting, dataset
from lorakit.data.cache import cached
from lorakit.data.chat_format import Chat
from lorakit.data.dataset import SPLIT, TOKENS, Summary, TokenizedData
from lorakit.data.formats import Format, Lines, Pairs, RunningText, format_named, open_data, template_for
from lorakit.data.prepare import prepare
from lorakit.data.records import Conversation, plain
from lorakit.data.sources.opening import held_out_sources
from lorakit.data.sources.source import Source
from lorakit.data.split import LEFT_OUT, TRAIN, VALIDATION
from lorakit.data.tally import Tally
from lorakit.data.template import RunningTextTemplate, Template, TemplateConfig
from lorakit.data.tokens import add_tokens
from lorakit.errors import UserError
from lorakit.privacy import scrub
from lorakit.privacy.numbers import find_numbers
from lorakit.recipe import DataSection, Recipe
from lorakit.results import perplexity
from lorakit.system.file_names import cache_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Json = dict[str, Any]

_BEFORE_THE_KEY = {"train.objective": "sft", "train.optimizer": "adamw", "data_collator": None}
"""What a run did that is older than these keys."""


def upgrade_manifest(content: Json) -> Json:
    """lorakit.json as today's release would have written it."""
    template = {"turns": "people", "speakers": [], "system": None, "row_keys": {}} | content["template"]
    template.pop("version", None)
    run, recipe = dict(content["run"]), dict(content["recipe"])
    if "identity" in run:
        run["identity"] = _BEFORE_THE_KEY | run["identity"]
    if isinstance(recipe.get("data"), dict):
        recipe["data"] = {key: value for key, value in recipe["data"].items() if key != "version"}
    upgraded = content | {"template": template, "run": run, "recipe": recipe}
    # Version 1 vouched only for the card.
    checksums = {"README.md": content.get("card_checksum")}
    return {"made_by": _made_by(upgraded), "checksums": checksums, "run_folder": None} | upgraded


def upgrade_state(state: Json) -> Json:
    """A checkpoint's run_state.json, likewise."""
    for event in state["history"]:
        if "eval_loss" in event:  # In version 1 the loss was always the cross-entropy, and stood alone.
            event.setdefault("eval_perplexity", perplexity(event["eval_loss"]))
    identity, speedups = _BEFORE_THE_KEY | state["identity"], state.pop("arithmetic", {})
    return state | {"identity": identity, "speedups": speedups, "may_keep_start": False}


def _made_by(content: Json) -> str | None:
    """Version 1 does not say, but each command left out other fields. None is a merge, or a copy of one."""
    is_adapter = "adapter_config.json" in content["files"]
    if not content["recipe"]:
        return "mix" if is_adapter else "merge"
    if "model.gguf" in content["files"]:
        return "merge"
    is_merged = not is_adapter and content["recipe"].get("train", {}).get("method", "lora") == "lora"
    if content["data_fingerprint"]:
        return "merge" if is_merged else "fit"
    return None if is_merged else "share"


def tokenize_again(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    config: TemplateConfig,
    fingerprint: str,
    earlier: Sequence[TokenizedData],
    *,
    may_be_cached: bool = True,
) -> TokenizedData | None:
    """The data of a run that kept none, from its recipe. None if it no longer gives those very tokens."""
    add_tokens(tokenizer, config.tokens)
    candidates = _read_again(recipe, tokenizer, config, earlier)
    if may_be_cached:
        candidates = itertools.chain(candidates, _left_in_cache(recipe, config))
    matches = (found for found in candidates if dataset.fingerprint(*found[:2]) == fingerprint)
    if not (match := next(matches, None)):
        return None
    tokens, parts, summary, questions = match

    def write(folder: Path) -> Summary:
        shutil.copyfile(tokens, folder / TOKENS)
        np.save(folder / SPLIT, parts)
        dataset.write_questions(folder, questions)
        return replace(summary, template=asdict(config))

    return TokenizedData(*cached([fingerprint, summary, config], write), template_for(tokenizer, config))


Candidate = tuple[Path, NDArray[np.int8], Summary, list[dataset.Question]]


def _read_again(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    config: TemplateConfig,
    earlier: Sequence[TokenizedData],
) -> Iterator[Candidate]:
    with suppress(UserError):  # A run of today's, whose run/ was deleted.
        data = prepare(recipe, tokenizer, None, config, earlier=earlier, trained=True)
        yield data.folder / TOKENS, np.load(data.folder / SPLIT), data.summary, data.questions()
    for formats in (_VERSION_2, _VERSION_1):
        with suppress(UserError):
            data = prepare(recipe, tokenizer, None, config, trained=True, formats=formats)
            parts = np.load(data.folder / SPLIT)
            parts[parts == LEFT_OUT] = VALIDATION  # They measured on these too.
            yield data.folder / TOKENS, parts, data.summary, data.questions()


def _left_in_cache(recipe: Recipe, config: TemplateConfig) -> Iterator[Candidate]:
    """Version 2's own entries serve even where the files are gone, or today's readers make more of them."""
    changed_at = 0
    with suppress(UserError):
        sources = open_data(recipe.data, Tally())[1] + held_out_sources(recipe.data, Tally())
        changed_at = max(
            (file.stat().st_mtime_ns for source in sources for file in source.files), default=2**63
        )
    for tokens in (cache_folder() / "data").glob("*.arrow"):
        if tokens.stat().st_mtime_ns < changed_at:
            continue
        with suppress(OSError, KeyError, ValueError):
            old, groups = (
                json.loads(tokens.with_suffix(".json").read_bytes()),
                dataset.column(tokens, "group"),
            )
            held = np.arange(len(groups)) >= old["train_count"]
            if recipe.data.eval_fraction and not held.any():
                hold_out = format_named(config.format).hold_out
                held = hold_out(groups, recipe.data.eval_fraction, recipe.train.seed, Tally())
            kept = {key: old[key] for key in ("objective", "dropped", "longest", "sample_prompts", "chat")}
            unscored = {"an earlier release kept no prompts": int(held.sum())}
            summary = Summary(
                template={},
                max_length=recipe.data.max_length or 0,
                sources=[],
                notices=[],
                unscored=unscored,
                duplicates=0,
                overlap=0,
                **kept,
            )
            yield tokens, np.where(held, VALIDATION, TRAIN).astype(np.int8), summary, []


class _Scrubber1(scrub.Scrubber):
    """It took every number and address for private, and saw through no disguise."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        self._words = scrub.word_pattern(words, gap=r"\s+", dashes=re.compile("(?!)"))

    def _spans(self, text: str) -> list[scrub.Span]:
        spans: list[scrub.Span] = [*find_numbers(text)]
        spans += [(*match.span(), "email") for match in scrub.EMAIL.finditer(text)]
        return spans + [
            (*match.span(), "word") for match in (self._words.finditer(text) if self._words else ())
        ]


class _Template1(Template):
    """It added a start and an end token even to a text that spelled its own."""

    def _after_start(self, ids: list[int]) -> list[int]:
        return ids

    def _ended(self, texts: list[str]) -> list[list[int]]:
        return [[*ids, self.end_id] for ids in self.tokenizer.encode(texts)]


class _Lines1(Lines):
    template_class = _Template1


class _RunningText1(RunningText):
    template_class = type("_RunningTextTemplate1", (_Template1, RunningTextTemplate), {})


class _Chat1(Chat):
    """Data with roles was read as a messenger's is."""

    scrubber_class = _Scrubber1


class _Pairs1(Pairs):
    """Always in the plain template, without a system prompt, and cut like any other example."""

    cut = staticmethod(cutting.split)
    read = Format.read

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Conversation]:
        for row in source.rows(tally):
            asks = data.prompt_column or columns.known_column(row, columns.PROMPT_NAMES) or ""
            answers = data.completion_column or columns.known_column(row, columns.COMPLETION_NAMES) or ""
            prompt, completion = columns.cell_text(row, asks, tally), columns.cell_text(row, answers, tally)
            is_alpaca = not data.prompt_column and plain(asks) == "instruction"
            context_column = columns.known_column(row, ("input", "context")) if is_alpaca else None
            if context_column and (context := columns.cell_text(row, context_column, tally)).strip():
                prompt = f"{prompt}\n\n{context}"
            if completion.strip():
                yield Conversation.pair(prompt, completion, row.origin)


_VERSION_2: dict[str, type[Format]] = {}
_VERSION_1 = {"lines": _Lines1, "text": _RunningText1, "chat": _Chat1, "pairs": _Pairs1}
