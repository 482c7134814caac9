"""From a recipe to a tokenized data set: open the sources, read records, tokenize them, and hold some out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lorakit.data import dataset, preferences
from lorakit.data.cache import Summary, cached
from lorakit.data.dataset import Split
from lorakit.data.formats import Format, Records, open_data
from lorakit.data.records import Prompt, Record, sides
from lorakit.data.sample_prompts import choose_prompts
from lorakit.data.sources.opening import held_out_sources
from lorakit.data.split import Grouped
from lorakit.data.tally import Tally
from lorakit.data.template import Template, TemplateConfig
from lorakit.data.tokens import add_tokens, count_unused, wanted_tokens
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES, Recipe
from lorakit.results import ChatFacts, PreviewResult

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, kw_only=True)
class TokenizedData:
    train: Split
    validation: Split | None
    template: Template
    objective: str
    """train.objective, or what `auto` makes of this data."""
    max_length: int
    fingerprint: str
    """A run resumes only on data with the same one."""
    dropped: dict[str, int]
    """What is neither trained on nor held out: reason to count."""
    notices: list[str]
    """Every guess, split, cut and overlap."""
    sample_prompts: list[Prompt]
    cache_bytes: int
    cache_key: str
    longest: int
    """The tokens of the longest example, before any cut."""
    duplicates: int
    """Training examples that repeat an earlier one."""
    overlap: int
    """Held-out examples that share a prompt, a line or a passage with the training data."""
    chat: ChatFacts | None
    read_records: Callable[[], Records]
    """From the sources again, for whoever needs the text itself."""

    def summary(self) -> PreviewResult:
        return PreviewResult(
            format=self.template.config.format,
            examples=len(self.train),
            tokens=self.train.token_count,
            target_tokens=self.train.target_count,
            eval_examples=len(self.validation or ()),
            eval_tokens=self.validation.token_count if self.validation else 0,
            eval_target_tokens=self.validation.target_count if self.validation else 0,
            max_length=self.max_length,
            longest=self.longest,
            duplicates=self.duplicates,
            overlap=self.overlap,
            dropped=self.dropped,
            notices=self.notices,
            cache_bytes=self.cache_bytes,
            chat=self.chat,
            has_rejected=self.train.has_rejected,
        )


def prepare(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    position_limit: int | None,
    inherited: TemplateConfig,
    *,
    trained: bool = False,
    cache_key: str | None = None,
) -> TokenizedData:
    """What `fit` trains on and `preview` shows. New tokens are added to `tokenizer` in place.

    `inherited` is how the model was prompted so far. If it is `trained`, the data adds no tokens to it.
    """
    data, tally = recipe.data, Tally()
    format_, sources = open_data(data, tally)
    eval_sources = held_out_sources(data, tally, format_.wants)
    max_length = _max_length(recipe, format_, position_limit)

    @cache
    def template_with(config: TemplateConfig) -> Template:
        add_tokens(tokenizer, config.tokens)
        return format_.template(tokenizer, config)

    added = wanted_tokens(recipe.tokens, data.encoding, tally)
    tokens = tuple(dict.fromkeys([*inherited.tokens, *added]))
    template = template_with(inherited.for_data(data, format_.name, tokens))
    read = partial(format_.read, sources, eval_sources, recipe, template, trained=trained)

    def read_and_tokenize(path: Path, objective: str = recipe.train.objective) -> Summary:
        found = Tally()
        records = read(found)
        try:
            return _tokenize(
                records, format_, template_with(records.config), objective, max_length, path, found
            )
        except preferences.Found:  # A row has a rejected answer, so `auto` does not mean sft after all.
            return read_and_tokenize(path, PREFERENCE_OBJECTIVES[0])

    reading = replace(data, train=None, eval=None, max_length=max_length)
    settings = [reading, recipe.chat, len(sources), template.config, template.tokenizer.identity, trained]
    settings.append(recipe.train.objective)
    path, summary = cached([*sources, *eval_sources], settings, read_and_tokenize, cache_key)
    template = template_with(TemplateConfig.from_json(summary.config))

    groups = dataset.column(path, "group")
    held = np.arange(len(groups)) >= summary.train_count
    if data.eval_fraction and not eval_sources:
        held |= format_.hold_out(groups, data.eval_fraction, recipe.train.seed, tally)
    train = Split(path, np.flatnonzero(~held))
    validation = Split(path, np.flatnonzero(held)) if held.any() else None

    count_unused([token for token in summary.unused_tokens if token in added], tally)
    duplicates = len(train) - len(np.unique(train.digests))
    overlap = int(np.isin(groups[held], groups[~held]).sum())
    whose = "Examples" if trained else "Training examples"
    tally.counted[f"{whose} that repeat an earlier one, and were kept"] = duplicates
    tally.counted[f"{format_.overlap}, which flatters the held-out loss"] = overlap
    tally.dropped.update(summary.dropped)
    splits = [train, validation] if validation else [train]
    return TokenizedData(
        train=train,
        validation=validation,
        template=template,
        objective=summary.objective,
        max_length=max_length,
        fingerprint=dataset.fingerprint(splits),
        dropped=dict(tally.dropped),
        notices=[*tally.notices(), *summary.notices],
        sample_prompts=template.prompts(summary.sample_prompts)
        or choose_prompts(splits[::-1], template.sample_prompt),
        cache_bytes=path.stat().st_size,
        cache_key=summary.key,
        longest=summary.longest,
        duplicates=duplicates,
        overlap=overlap,
        chat=ChatFacts(**summary.chat) if summary.chat else None,
        read_records=lambda: read(Tally()),
    )


def _tokenize(
    records: Records,
    format_: Format,
    template: Template,
    objective: str,
    max_length: int,
    path: Path,
    tally: Tally,
) -> Summary:
    """Streams records through the template into the file, so memory stays flat however large the data is."""
    longest = 0

    def examples(part: Iterable[Record], objective: str) -> Iterator[Grouped]:
        nonlocal longest
        # Unless the objective compares answers, this is `template.examples`.
        for example, group in preferences.examples(part, objective, template, max_length, tally):
            longest = max(longest, *(len(side["input_ids"]) for side in sides(example)))
            yield from ((piece, group) for piece in format_.cut(example, max_length, tally))

    with dataset.new_file(path) as file:
        train_count, seen = dataset.write_examples(file, examples(records.train, objective))
        objective = "sft" if objective == "auto" else objective
        dataset.write_examples(file, examples(records.validation, objective))
    records = records.completed(records)
    return Summary(
        train_count=train_count,
        objective=objective,
        config=asdict(records.config),
        dropped=dict(+tally.dropped),
        notices=tally.notices(),
        longest=longest,
        unused_tokens=[token for token, id_ in template.tokenizer.added_ids.items() if id_ not in seen],
        sample_prompts=records.sample_prompts,
        chat=asdict(records.chat) if records.chat else None,
    )


def _max_length(recipe: Recipe, format_: Format, position_limit: int | None) -> int:
    limit = recipe.scratch.context if recipe.train.method == "scratch" else position_limit
    if (asked := recipe.data.max_length) and limit and asked > limit:
        raise UserError(
            f"data.max_length is {asked}, but the model's limit is {limit} positions. "
            f"Set it to {limit} or less; longer examples are split, not lost."
        )
    return asked or min(format_.max_length, limit or format_.max_length)
