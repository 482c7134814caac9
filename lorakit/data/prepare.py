"""From a recipe to a tokenized data set: detect, read, transform, tokenize, and hold some out."""

import itertools
import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakit.data import dataset, split
from lorakit.data.answers import MAX_TOKENS, AnswerConfig
from lorakit.data.dataset import (
    SPLIT,
    TOKENS,
    Question,
    Split,
    Summary,
    TokenizedData,
    cached,
    content_hashes,
)
from lorakit.data.detect import DataSpec, detect
from lorakit.data.records import Conversation, Example, Prompt, Stats, map_strings, sides
from lorakit.data.sources.kinds import chats
from lorakit.data.split import LEFT_OUT, TRAIN, VALIDATION, Grouped, text_group
from lorakit.data.template import ChatTemplate, TemplateConfig, template_for, without_reasoning
from lorakit.data.tokenizer import add_tokens, batched, wanted_tokens
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES, ROW_KEYS, Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lorakit.data.transforms import Reading

_LEARNED = re.compile(b"\x01+")
"""In a loss mask."""


class Rules(NamedTuple):
    """The steps of `prepare` that a caller may replace."""

    name: str
    conversations: Callable[["Reading"], Iterable[Conversation]]
    examples: Callable[[Iterable[Conversation], ChatTemplate, str, int, Stats], Iterable[Grouped]]


def prepare(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    position_limit: int | None,
    inherited: TemplateConfig,
    *,
    settings: Mapping[str, Any] | None = None,
    earlier: Sequence[TokenizedData] = (),
    learned_answers: Sequence[AnswerConfig] = (),
    trained: bool = False,
    for_scoring: bool = False,
    has_references: bool = False,
    rules: Rules | None = None,
) -> TokenizedData:
    """What `fit` trains on and `preview` shows. New tokens are added to `tokenizer` in place.

    `inherited` is how the model was prompted so far, `settings` how its data was read, and `earlier` that
    data. Its `learned_answers` stay allowed. If it is `trained`, the data adds no tokens to it. Data
    `for_scoring` makes all its rows questions. If it `has_references`, an answer that is a list is several.
    """
    spec = detect(recipe, settings)
    schema = _given_schema(recipe.data.schema)
    if (recipe.data.schema or spec.data.answers in ("labels", "json")) and not spec.format.has_roles:
        raise UserError(
            f"The data is read as {spec.format.name}, which has no answers to be labels or JSON. Give "
            f"prompts with answers, or remove data.{'schema' if recipe.data.schema else 'answers'}."
        )
    stats = spec.stats
    sources, max_length = spec.sources + spec.eval_sources, _max_length(recipe, spec, position_limit)
    hashes, added = content_hashes(sources), wanted_tokens(recipe.tokens, spec.data.encoding, stats)

    @cache
    def template_with(config: TemplateConfig) -> ChatTemplate:
        add_tokens(tokenizer, config.tokens)
        return template_for(tokenizer, config)

    def write(folder: Path) -> Summary:
        # Imported here, as tokens from the cache need none of it.
        from lorakit.data.examples import examples_of, truncate
        from lorakit.data.transforms import Reading, transformed

        steps, longest = rules or Rules("", transformed, examples_of), 0
        answer_lengths = array("i")
        objective = "sft" if recipe.train.objective == "auto" else recipe.train.objective
        reading = Reading(spec, recipe, start.config, tokenizer, trained, folder, objective, has_references)
        conversations = steps.conversations(reading)
        template = template_with(config := reading.config)

        def examples(part: Iterable[Conversation]) -> Iterator[Grouped]:
            nonlocal longest
            for example, group in steps.examples(part, template, reading.objective, max_length, stats):
                for side in sides(example):
                    longest = max(longest, len(side["input_ids"]))
                length = 0 if config.is_cut_anywhere else _longest_answer(example)
                for piece in truncate(example, max_length, stats, repeats_prompt=config.has_answers):
                    answer_lengths.append(length)
                    yield piece, group

        with dataset.new_file(folder / TOKENS) as file:
            by_split = itertools.groupby(conversations, lambda conversation: conversation.held_out)
            (train_count, used_ids), *_ = [
                dataset.write_examples(file, examples(part)) for _, part in by_split
            ]
        unused = [token for token in added if template.tokenizer.added_ids[token] not in used_ids]
        shown = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
        stats.counted[f"Added tokens that never occur in the training data ({shown})"] = len(unused)

        fraction = 0 if spec.eval_sources else spec.data.eval_fraction
        parts = _split(folder, train_count, fraction, recipe.train.seed, config, earlier, stats)
        np.save(folder / SPLIT, parts)
        digests = dataset.column(folder / TOKENS, "digest")[parts == TRAIN]
        duplicates = len(digests) - len(np.unique(digests))
        whose = "Examples" if trained else "Training examples"
        stats.counted[f"{whose} that repeat an earlier one, and were kept"] = duplicates

        groups = dataset.column(folder / TOKENS, "group")
        has_right_answers = config.has_answers and _has_right_answers(groups[parts == TRAIN], digests)
        untrained = np.setdiff1d(groups, groups[parts == TRAIN]) if config.has_answers else groups[:0]
        answers = _held_to(conversations, reading, set(untrained), schema, learned_answers)
        room = int(np.array(answer_lengths)[parts == TRAIN].max(initial=0)) * 3 // 2 + 1
        answers = replace(
            answers,
            max_tokens=min(
                max(room, answers.max_tokens), (_context(recipe, position_limit) or MAX_TOKENS) - 1
            ),
            greedy=answers.greedy or has_right_answers,
            is_found=True,
        )

        unscored, questions = Counter[str](), []
        scored = set(groups[parts == (TRAIN if for_scoring else VALIDATION)])
        if config.has_answers and scored:
            # From the conversations, since tokens need not decode to the text that they came from.
            candidates = (row for row in conversations if row.held_out or not spec.eval_sources)
            held_out = (row for row in candidates if text_group(row) in scored)
            questions = _questions(held_out, template, max_length, unscored)
        dataset.write_questions(folder, questions)
        if config.has_answers and not questions:
            spread = itertools.islice(conversations, 0, None, max(1, train_count // dataset.CANDIDATES))
            questions = _questions(spread, template, max_length, Counter())
        by_text = {question.prompt.text: question for question in questions}
        if content_hashes(sources) != hashes:
            raise UserError(f"{sources[0].name}: the data changed while it was read. Run again.")
        return Summary(
            template=asdict(config),
            objective=reading.objective,
            max_length=max_length,
            sources=[*hashes, *added],
            dropped=dict(+stats.dropped),
            notices=stats.notices(),
            unscored=dict(unscored),
            longest=longest,
            duplicates=duplicates,
            overlap=int((parts == LEFT_OUT).sum()),
            answers=asdict(answers) | {"labels": [*answers.labels]},
            answer_keys=answer_keys(recipe),
            samples=[by_text[text] for text in dataset.choose_samples(by_text)],
            chat=asdict(reading.facts) if reading.facts else None,
            scrubbed=reading.replaced.total() if reading.replaced else 0,
            private_values=reading.private_values,
        )

    start = template_with(_first_config(spec, inherited, added, tokenizer))
    data_keys = replace(spec.data, train=None, eval=None, schema=None, max_length=max_length)
    keys = [data_keys, spec.chat, rules and rules.name, schema, _context(recipe, position_limit)]
    content = [[source.name for source in sources], hashes, added, stats.notices(), start.tokenizer.identity]
    purpose = [
        recipe.train.objective,
        recipe.train.seed,
        [old.fingerprint for old in earlier],
        learned_answers,
    ]
    folder, summary = cached(
        [keys, content, purpose, start.config, trained, for_scoring, has_references], write
    )
    return TokenizedData(folder, summary, template_with(TemplateConfig.from_json(summary.template)))


def open_tokenized(folder: Path, tokenizer: "PreTrainedTokenizerBase") -> TokenizedData | None:
    """What `TokenizedData.keep` wrote, unless it is missing or damaged. `tokenizer` gets its tokens."""
    if not (summary := Summary.read(folder)):
        return None
    config = TemplateConfig.from_json(summary.template)
    add_tokens(tokenizer, config.tokens)
    return TokenizedData(folder, summary, template_for(tokenizer, config))


def source_hashes(recipe: Recipe, settings: Mapping[str, Any]) -> list[str]:
    """As in the summary, but without reading any row."""
    spec = detect(recipe, settings, guesses=False)
    hashes = content_hashes(spec.sources + spec.eval_sources)
    return [*hashes, *wanted_tokens(recipe.tokens, recipe.data.encoding, Stats())]


def answer_keys(recipe: Recipe) -> list[str]:
    """As in the summary."""
    asked, schema = recipe.data.answers, _given_schema(recipe.data.schema)
    if schema is not None:
        return ["json", f"{split.digest(json.dumps(schema).encode()):016x}"]
    return [] if asked == "auto" else [asked]


def _given_schema(file: str | None) -> dict[str, Any] | None:
    if not file:
        return None
    from lorakit.data.schema import read_schema

    return read_schema(Path(file))


def _held_to(
    rows: Iterable[Conversation],
    reading: "Reading",
    untrained: set[int],
    schema: dict[str, Any] | None,
    earlier: Sequence[AnswerConfig],
) -> AnswerConfig:
    """The labels or the schema of the rows that are trained on, which are not of the `untrained` groups."""
    asked = reading.spec.data.answers if schema is None else "json"
    # Rival answers are two ways to say something, unless the model was held to labels or JSON before.
    are_rivals = reading.objective in PREFERENCE_OBJECTIVES and not earlier
    if not reading.config.has_answers or (are_rivals and asked == "auto"):
        return AnswerConfig()
    from lorakit.data.answer_kinds import count_unknown, find_answers

    def is_held_out(row: Conversation) -> bool:
        return row.held_out or text_group(row) in untrained

    if schema and reading.replaced is not None:  # As the answers were.
        schema = map_strings(schema, chats("scrubber")(reading.spec.chat.private_words).scrub_text)
    answers = find_answers(itertools.filterfalse(is_held_out, rows), asked, schema, earlier)
    if asked == "auto" and answers.kind != "text" and any(old.kind != answers.kind for old in earlier):
        reading.stats.remark(
            f"The model has learned other answers before, so it stays free to give them. data.answers: "
            f"{answers.kind} holds it to those of this data."
        )
        return answers.as_text()
    if answers.labels:
        count_unknown(filter(is_held_out, rows), answers.labels, reading.stats)
    return answers


def _longest_answer(example: Example) -> int:
    return max(map(len, _LEARNED.findall(example["loss_mask"].tobytes())), default=0)


def _has_right_answers(groups: split.Groups, digests: split.Groups) -> bool:
    """Not if most rows are among very many answers to one prompt, such as "Write a poem"."""
    _, distinct = np.unique(digests, return_index=True)
    _, sizes = np.unique(groups[distinct], return_counts=True)
    return bool(2 * sizes[sizes > dataset.MOST_REFERENCES].sum() <= sizes.sum())


def _first_config(
    spec: DataSpec, inherited: TemplateConfig, added: list[str], tokenizer: "PreTrainedTokenizerBase"
) -> TemplateConfig:
    """Before any row is read. The transforms settle the rest."""
    data, has_roles = spec.data, spec.format.has_roles
    is_dated = has_roles and "strftime_now" in str(tokenizer.chat_template)
    return TemplateConfig(
        spec.format.name,
        tuple(dict.fromkeys([*inherited.tokens, *added])),
        speakers=inherited.speakers,
        skips_reasoning=inherited.skips_reasoning,
        system=inherited.system if has_roles and data.system is None else None,
        row_keys={key: getattr(data, key) for key in ROW_KEYS if getattr(data, key) is not None},
        date=inherited.date or (date.today().isoformat() if is_dated else None),
    )


def _split(
    folder: Path,
    train_count: int,
    fraction: float,
    seed: int,
    config: TemplateConfig,
    earlier: Sequence[TokenizedData],
    stats: Stats,
) -> NDArray[np.int8]:
    """Nothing is held out that the weights have learned, or will."""
    groups = dataset.column(folder / TOKENS, "group")
    held = np.arange(len(groups)) >= train_count
    learned, held_before = np.zeros((2, len(groups)), np.bool_)
    if earlier:
        examples, by_passage = Split(folder / TOKENS, np.arange(len(groups))), config.is_cut_anywhere
        learned = examples.found_in((old.train for old in earlier), by_passage=by_passage)
        held_before = examples.found_in((old.validation for old in earlier), by_passage=by_passage) & ~learned
        what = "Examples that the model was trained on before, so that none is held out"
        stats.counted[what] = int(learned.sum())
    if fraction:
        if not held.any():
            # What was held out before stays so, and a share of the rows that are new joins it.
            new = np.flatnonzero(~learned & ~held_before)
            held = held_before & (not held_before.all())
            held[new] = split.hold_out(groups[new], fraction, seed, config, stats) if len(new) else False
        held &= ~learned
    overlap, (validation, train) = held & learned, (np.flatnonzero(part) for part in (held, ~held))
    overlap[validation] |= Split(folder / TOKENS, validation).found_in(
        [Split(folder / TOKENS, train)], by_passage=config.format == "text"
    )
    stats.dropped["held-out examples that are also in the training data"] = int(overlap.sum())
    return np.select([overlap, held], [LEFT_OUT, VALIDATION], TRAIN).astype(np.int8)


def _questions(
    conversations: Iterable[Conversation], template: ChatTemplate, max_length: int, unscored: Counter[str]
) -> list[Question]:
    """One for each distinct prompt."""
    questions: dict[tuple[int, ...], Question] = {}
    for batch in batched(conversations, lambda conversation: conversation.contents):
        usable = list(filter(_ends_in_text, batch))
        unscored += {"they end in a tool call, or in no answer": len(batch) - len(usable)}
        for row, example in zip(usable, template.encode(usable), strict=True):
            if len(example["input_ids"]) > max_length:
                unscored[f"they are longer than max_length ({max_length:,} tokens)"] += 1
                continue
            ids = template.prompt(row.question.messages, row.tools)
            known = questions.get(tuple(ids)) or Question(
                Prompt(row.prompt, ids, row.tools or None), [], 0, text_group(row)
            )
            known.references.append(without_reasoning(row.messages[-1].content))
            longest = max(known.answer_tokens, len(example["input_ids"]) - len(ids))
            questions[tuple(ids)] = known._replace(answer_tokens=longest)
    return list(questions.values())


def _ends_in_text(conversation: Conversation) -> bool:
    last = conversation.messages[-1]
    is_text = without_reasoning(last.content) and "tool_calls" not in (last.extras or {})
    return bool(last.role == "assistant" and is_text and conversation.question.messages)


def _context(recipe: Recipe, position_limit: int | None) -> int | None:
    return recipe.scratch.context if recipe.train.method == "scratch" else position_limit


def _max_length(recipe: Recipe, spec: DataSpec, position_limit: int | None) -> int:
    limit = _context(recipe, position_limit)
    if (asked := recipe.data.max_length) and limit and asked > limit:
        raise UserError(
            f"data.max_length is {asked}, but the model's limit is {limit} positions. "
            f"Set it to {limit} or less; longer examples are split, not lost."
        )
    return asked or min(spec.format.max_length, limit or spec.format.max_length)
