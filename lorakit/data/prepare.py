"""From a recipe to a tokenized data set: open the sources, read records, tokenize them, and hold some out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lorakit.data import dataset, preferences
from lorakit.data.cache import cached, content_hashes
from lorakit.data.dataset import SPLIT, TOKENS, Question, Split, Summary, TokenizedData
from lorakit.data.formats import Format, Records, open_data, template_for
from lorakit.data.records import Conversation, Prompt, Record, sides, texts_of
from lorakit.data.sources.opening import held_out_sources
from lorakit.data.split import LEFT_OUT, TRAIN, VALIDATION, Grouped, text_group
from lorakit.data.tally import Tally
from lorakit.data.template import AnswerTemplate, Template, TemplateConfig, without_reasoning
from lorakit.data.tokenizer import batched
from lorakit.data.tokens import add_tokens, count_unused, wanted_tokens
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES, Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prepare(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    position_limit: int | None,
    inherited: TemplateConfig,
    *,
    earlier: Sequence[TokenizedData] = (),
    trained: bool = False,
    for_scoring: bool = False,
    formats: Mapping[str, type[Format]] | None = None,
) -> TokenizedData:
    """What `fit` trains on and `preview` shows. New tokens are added to `tokenizer` in place.

    `inherited` is how the model was prompted so far, and `earlier` the data that it has learned. If it is
    `trained`, the data adds no tokens to it. Data `for_scoring` makes questions of all its rows.
    """
    data, tally = recipe.data, Tally()
    format_, sources = open_data(data, tally)
    if formats and format_.name in formats:
        format_ = formats[format_.name](format_.name)
    eval_sources = held_out_sources(data, tally, format_.wants)
    max_length, hashes = _max_length(recipe, format_, position_limit), content_hashes(sources + eval_sources)

    @cache
    def template_with(config: TemplateConfig) -> Template:
        add_tokens(tokenizer, config.tokens)
        return format_.template(tokenizer, config)

    added = wanted_tokens(recipe.tokens, data.encoding, tally)
    tokens = tuple(dict.fromkeys([*inherited.tokens, *added]))
    start = template_with(inherited.for_data(data, format_.name, tokens))

    def read(tally: Tally) -> Records:
        return format_.read(sources, eval_sources, recipe, start, tally, trained=trained)

    def write(folder: Path, objective: str = recipe.train.objective) -> Summary:
        found, longest = Tally(), 0
        records = read(found)
        template = template_with(records.config)

        def examples(part: Iterable[Record]) -> Iterator[Grouped]:
            nonlocal longest
            # Unless the objective compares answers, this is `template.examples`.
            for example, group in preferences.examples(part, objective, template, max_length, found):
                longest = max(longest, *(len(side["input_ids"]) for side in sides(example)))
                yield from ((piece, group) for piece in format_.cut(example, max_length, found))

        try:
            with dataset.new_file(folder / TOKENS) as file:
                train_count, used_ids = dataset.write_examples(file, examples(records.train))
                objective = "sft" if objective == "auto" else objective
                dataset.write_examples(file, examples(records.validation))
        except preferences.Found:  # A row has a rejected answer, so `auto` does not mean sft after all.
            return write(folder, PREFERENCE_OBJECTIVES[0])
        records = records.completed(records)
        count_unused([token for token in added if template.tokenizer.added_ids[token] not in used_ids], found)

        fraction = 0 if eval_sources else data.eval_fraction
        parts = _split(folder, train_count, fraction, recipe.train.seed, format_, template, earlier, found)
        np.save(folder / SPLIT, parts)
        digests = dataset.column(folder / TOKENS, "digest")[parts == TRAIN]
        duplicates = len(digests) - len(np.unique(digests))
        whose = "Examples" if trained else "Training examples"
        found.counted[f"{whose} that repeat an earlier one, and were kept"] = duplicates

        unscored, questions = Counter[str](), []
        groups = dataset.column(folder / TOKENS, "group")[parts == (TRAIN if for_scoring else VALIDATION)]
        if isinstance(template, AnswerTemplate) and len(groups):
            # Read again, since tokens need not decode to the text that they came from.
            again, wanted = read(Tally()), set(groups.tolist())
            rows: Iterable[Any] = again.validation if eval_sources else again.train
            held_out = (row for row in rows if text_group(row) in wanted)
            questions = _questions(held_out, template, max_length, unscored)
        dataset.write_questions(folder, questions)
        if content_hashes(sources + eval_sources) != hashes:
            raise UserError(f"{sources[0].name}: the data changed while it was read. Run again.")
        return Summary(
            template=asdict(records.config),
            objective=objective,
            max_length=max_length,
            sources=[*hashes, *added],
            dropped=dict(tally.dropped + found.dropped),
            notices=[*tally.notices(), *found.notices()],
            unscored=dict(unscored),
            longest=longest,
            duplicates=duplicates,
            overlap=int((parts == LEFT_OUT).sum()),
            sample_prompts=records.sample_prompts,
            chat=asdict(records.chat) if records.chat else None,
        )

    reading = [
        replace(data, train=None, eval=None, max_length=max_length),
        recipe.chat,
        type(format_).__name__,
    ]
    content = [[source.name for source in sources], hashes, added, tally.notices(), start.tokenizer.identity]
    purpose = [recipe.train.objective, recipe.train.seed, [old.fingerprint for old in earlier]]
    folder, summary = cached([reading, content, purpose, start.config, trained, for_scoring], write)
    return TokenizedData(folder, summary, template_with(TemplateConfig.from_json(summary.template)))


def open_tokenized(folder: Path, tokenizer: "PreTrainedTokenizerBase") -> TokenizedData | None:
    """What `TokenizedData.keep` wrote, unless it is missing or damaged. `tokenizer` gets its tokens."""
    if not (summary := Summary.read(folder)):
        return None
    config = TemplateConfig.from_json(summary.template)
    add_tokens(tokenizer, config.tokens)
    return TokenizedData(folder, summary, template_for(tokenizer, config))


def source_hashes(recipe: Recipe) -> list[str]:
    """As in the summary, but without reading any row."""
    format_, sources = open_data(recipe.data, Tally())
    hashes = content_hashes(sources + held_out_sources(recipe.data, Tally(), format_.wants))
    return [*hashes, *wanted_tokens(recipe.tokens, recipe.data.encoding, Tally())]


def _split(
    folder: Path,
    train_count: int,
    fraction: float,
    seed: int,
    format_: Format,
    template: Template,
    earlier: Sequence[TokenizedData],
    tally: Tally,
) -> NDArray[np.int8]:
    """Nothing is held out that the weights have learned, or will."""
    groups = dataset.column(folder / TOKENS, "group")
    held = np.arange(len(groups)) >= train_count
    learned, held_before = np.zeros((2, len(groups)), np.bool_)
    if earlier:
        examples, by_passage = Split(folder / TOKENS, np.arange(len(groups))), template.config.is_cut_anywhere
        learned = examples.found_in((old.train for old in earlier), by_passage=by_passage)
        held_before = examples.found_in((old.validation for old in earlier), by_passage=by_passage) & ~learned
        tally.counted["Examples that the model was trained on before, so that none is held out"] = (
            learned.sum()
        )
    if fraction:
        if not held.any():
            # What was held out before stays so, and a share of the rows that are new joins it.
            new = np.flatnonzero(~learned & ~held_before)
            held = held_before & (not held_before.all())
            held[new] = format_.hold_out(groups[new], fraction, seed, tally) if len(new) else False
        held &= ~learned
    overlap = held & (learned | np.isin(groups, groups[~held]))
    tally.dropped["held-out examples that are also in the training data"] = int(overlap.sum())
    return np.select([overlap, held], [LEFT_OUT, VALIDATION], TRAIN).astype(np.int8)


def _questions(
    records: Iterable[Conversation], template: AnswerTemplate, max_length: int, unscored: Counter[str]
) -> list[Question]:
    """One for each distinct prompt."""
    questions: dict[tuple[int, ...], Question] = {}
    for batch in batched(records, texts_of):
        usable = [record for record in batch if _ends_in_text(record)]
        unscored += {"they end in a tool call, or in no answer": len(batch) - len(usable)}
        prompts = template.encode_questions([record.question for record in usable])
        for record, ids, example in zip(usable, prompts, template.encode(usable), strict=True):
            if len(example["input_ids"]) > max_length:
                unscored[f"they are longer than max_length ({max_length:,} tokens)"] += 1
                continue
            known = questions.get(tuple(ids)) or Question(
                Prompt(record.prompt, ids), [], 0, text_group(record)
            )
            known.references.append(without_reasoning(record.messages[-1].text))
            longest = max(known.answer_tokens, len(example["input_ids"]) - len(ids))
            questions[tuple(ids)] = known._replace(answer_tokens=longest)
    return list(questions.values())


def _ends_in_text(record: Conversation) -> bool:
    last = record.messages[-1]
    is_text = without_reasoning(last.text) and "tool_calls" not in (last.extras or {})
    return bool(last.speaker == "assistant" and is_text and record.question.messages)


def _max_length(recipe: Recipe, format_: Format, position_limit: int | None) -> int:
    limit = recipe.scratch.context if recipe.train.method == "scratch" else position_limit
    if (asked := recipe.data.max_length) and limit and asked > limit:
        raise UserError(
            f"data.max_length is {asked}, but the model's limit is {limit} positions. "
            f"Set it to {limit} or less; longer examples are split, not lost."
        )
    return asked or min(format_.max_length, limit or format_.max_length)
