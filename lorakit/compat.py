"""The one door for what earlier releases stored. Nothing else knows of format versions 1 and 2.

Their manifests and states are upgraded as they are read. Their runs kept no tokens, so those are made once
more, and count only if they have the fingerprint that the run recorded.
"""

import copy
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lorakit.chats import messenger, scrub
from lorakit.chats.values import find_numbers
from lorakit.data import columns, dataset, examples, rows, split, transforms
from lorakit.data.answers import AnswerConfig
from lorakit.data.dataset import SPLIT, TOKENS, Summary, TokenizedData, cached
from lorakit.data.detect import detect
from lorakit.data.jinja_template import JinjaTemplate
from lorakit.data.prepare import Rules, prepare
from lorakit.data.records import (
    Conversation,
    Example,
    Message,
    Origin,
    Row,
    Stats,
    map_strings,
    plain,
    shared_start,
    with_system,
)
from lorakit.data.sources.arrow import ClassLabel
from lorakit.data.sources.kinds import Table
from lorakit.data.sources.office import read_workbook
from lorakit.data.split import LEFT_OUT, TRAIN, VALIDATION, Grouped
from lorakit.data.template import TemplateConfig, template_for
from lorakit.data.tokenizer import SafeTokenizer, add_tokens, speaker_of
from lorakit.data.transforms import Conversations, Reading
from lorakit.data.turns import read_turns
from lorakit.errors import UserError
from lorakit.recipe import DataSection, Recipe
from lorakit.results import perplexity
from lorakit.system.disk import checksum
from lorakit.system.file_names import ALLOWED, MANIFEST, cache_folder, matching
from lorakit.system.text_file import TextFile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lorakit.adapter.manifest import Manifest

Json = dict[str, Any]

_DEFAULTS_THEN = {
    "model.quantize": "none",
    "train.optimizer": "adamw",
    "train.batch_size": 16,
    "train.epochs": 3,
    "train.max_minutes": None,
    "train.eval_steps": None,
}
_BEFORE_THE_KEY = {"train.objective": "sft", "train.optimizer": "adamw", "data_collator": None}
"""What a run did that is older than these keys."""


def upgrade_manifest(content: Json) -> Json:
    """lorakit.json as today's release would have written it."""
    template = {"turns": "people", "speakers": [], "system": None, "row_keys": {}} | content["template"]
    template.pop("version", None)
    if template["turns"] in ("roles", "model"):  # Version 1's two ways to lay out roles.
        template["turns"] = "rendered"
    run, recipe = {"chosen": _DEFAULTS_THEN} | dict(content["run"]), dict(content["recipe"])
    chat = recipe["chat"] if isinstance(recipe.get("chat"), dict) else {}
    words = chat.get("private_words") or []
    if chat.get("scrub") or (words and chat.get("scrub") is None):  # As the model saw them.
        template["row_keys"] = scrub.scrubbed_keys(template["row_keys"], words)
    if "identity" in run:
        run["identity"] = _BEFORE_THE_KEY | run["identity"]
    if isinstance(recipe.get("data"), dict):
        recipe["data"] = {key: value for key, value in recipe["data"].items() if key != "version"}
    parts = list(map(upgrade_manifest, content.get("parts", [])))
    upgraded = content | {"template": template, "run": run, "recipe": recipe, "parts": parts}
    return {"made_by": _made_by(upgraded), "checksums": {}, "run_folder": None} | upgraded


def upgrade_checksums(content: Json, folder: Path) -> Json:
    """The same, with the checksums of all that was written in its folder."""
    checksums, listing = content.get("checksums"), folder / "checksums.json"
    if checksums is None:  # Version 1 vouched only for the card. The manifest was written last.
        written_at = (folder / MANIFEST).stat().st_mtime_ns
        older = (
            name for name in matching(folder, ALLOWED) if (folder / name).stat().st_mtime_ns <= written_at
        )
        checksums = {name: checksum(folder / name) for name in older if name in content["files"]}
        checksums["README.md"] = content.get("card_checksum") or checksums.get("README.md")
    if not (listing.exists() or (folder / "run_state.json").exists()):
        return content | {"checksums": checksums}
    checksums = {listing.name: None}  # A checkpoint had a list of its own.
    with suppress(OSError, TypeError, ValueError):
        checksums = dict(json.loads(listing.read_bytes())) | {listing.name: checksum(listing)}
    return content | {"checksums": checksums, "files": [*content["files"], *checksums]}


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
    run: "Manifest",
    settings: Json,
    earlier: Sequence[TokenizedData],
    *,
    learned_answers: Sequence[AnswerConfig] = (),
    limit: int | None = None,
    may_be_cached: bool = True,
) -> TokenizedData | None:
    """The data of a run that kept none, from its recipe. None if it no longer gives those very tokens."""
    add_tokens(tokenizer, run.template.tokens)
    configs = [replace(run.template, date=day) for day in _days(run, tokenizer)] or [run.template]
    read = partial(
        prepare, tokenizer=tokenizer, position_limit=limit, learned_answers=learned_answers, trained=True
    )
    again = (
        _read_again(recipe, config.format, partial(read, inherited=config), settings, earlier)
        for config in configs
    )
    candidates = itertools.chain(*again, _left_in_cache(recipe, configs[0]) if may_be_cached else ())
    matches = (found for found in candidates if dataset.fingerprint(*found[:2]) == run.data_fingerprint)
    if not (match := next(matches, None)):
        return None
    tokens, parts, summary, questions = match
    config = replace(run.template, date=summary.template.get("date", configs[0].date))

    def write(folder: Path) -> Summary:
        shutil.copyfile(tokens, folder / TOKENS)
        np.save(folder / SPLIT, parts)
        dataset.write_questions(folder, questions)
        return replace(summary, template=asdict(config))

    return TokenizedData(
        *cached([run.data_fingerprint, summary, config], write), template_for(tokenizer, config)
    )


def _days(run: "Manifest", tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """A template that writes the date wrote that of the day on which the run began."""
    if run.template.date or not (run.template.has_answers and "strftime_now" in str(tokenizer.chat_template)):
        return []
    times = [file.stat().st_mtime for file in Path(run.run_folder).rglob("*")] if run.run_folder else []
    began = date.fromtimestamp(min(times)) if times else date.today()
    return [date.fromordinal(began.toordinal() + days).isoformat() for days in (0, -1, 1, -2, -3)]


Candidate = tuple[Path, NDArray[np.int8], Summary, list[dataset.Question]]


def _read_again(
    recipe: Recipe,
    format_name: str,
    read: Callable[..., TokenizedData],
    settings: Json,
    earlier: Sequence[TokenizedData],
) -> Iterator[Candidate]:
    with suppress(UserError):  # A run of today's, whose run/ was deleted.
        data = read(recipe, settings=settings, earlier=earlier)
        yield data.folder / TOKENS, np.load(data.folder / SPLIT), data.summary, data.questions()
    if recipe.data.format == "auto" and not columns.named_columns(replace(recipe.data, system=None)):
        # They went by the columns' names alone, as we do once the format is set.
        recipe = replace(recipe, data=replace(recipe.data, format=format_name))
    # Version 2 took a table's first row for the header, whatever that looked like.
    with_header = replace(recipe, data=replace(recipe.data, header=True))
    attempts = [(recipe, rules) for rules in (_VERSION_2, _VERSION_1, _VERSION_2_ZIPPED)]
    for asked, rules in [*attempts, (with_header, _VERSION_2)]:
        with suppress(UserError, ValueError):
            data = read(asked, rules=rules)
            parts = np.load(data.folder / SPLIT)
            parts[parts == LEFT_OUT] = VALIDATION  # They measured on these too.
            yield data.folder / TOKENS, parts, data.summary, data.questions()


def _left_in_cache(recipe: Recipe, config: TemplateConfig) -> Iterator[Candidate]:
    """Version 2's own entries serve even where the files are gone, or today's readers make more of them."""
    changed_at = 0
    with suppress(UserError):
        spec = detect(recipe, guesses=False)
        sources = spec.sources + spec.eval_sources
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
                held = split.hold_out(groups, recipe.data.eval_fraction, recipe.train.seed, config, Stats())
            kept = {key: old[key] for key in ("objective", "dropped", "longest", "chat")}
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


# Version 2's rules, where they differ from today's.


class _Scrubber2(scrub.Scrubber):
    """It left tools and numbers alone."""

    def scrub(self, conversation: Conversation, has_roles: bool) -> Conversation:
        return super().scrub(conversation._replace(tools=()), has_roles)._replace(tools=conversation.tools)

    def _nested(self, value: Any) -> Any:
        return map_strings(value, self.scrub_text)


def _conversations_2(reading: Reading, scrubber: type[scrub.Scrubber] = _Scrubber2) -> Conversations:
    """It scrubbed no lines or text, merged no labels, and took one rejected answer for dpo."""
    spec, chat = reading.spec, reading.spec.chat
    sources, eval_sources = (
        [_table_2(source, spec.data) if isinstance(source, Table) else source for source in part]
        for part in (spec.sources, spec.eval_sources)
    )
    reading.spec = replace(spec, sources=sources, eval_sources=eval_sources)
    if spec.format.holds == "text":
        return transforms.transformed(reading, [])
    steps = [transforms.choose_speakers]
    found = transforms.transformed(
        reading, [_weights_2, *steps, transforms.end_with_an_answer] if spec.format.has_roles else steps
    )
    if chat.scrubs(by_default=spec.format.has_people):
        found = scrub.scrubbed(found, reading, scrubber(chat.private_words))
    if spec.format.has_people:
        return messenger.settle(found, reading)
    found = transforms.Spool(transforms.settle_roles(found, reading), reading)
    if reading.recipe.train.objective == "auto" and any(row.rejected and not row.held_out for row in found):
        reading.objective = "dpo"
    return found


def _weights_2(conversations: Conversations, reading: Reading) -> Conversations:
    """chat.learn overrode a weight of 0. chat.rename spread it to equal answers."""
    chat = reading.spec.chat
    for row in conversations:
        if chat.rename or chat.leave_out or chat.learn:
            off = {m.content for m in row.messages if m.role == "assistant" and not (m.train or chat.learn)}
            row = row._replace(messages=[m._replace(train=m.content not in off) for m in row.messages])
        yield row


def _table_2(table: Table, data: DataSection) -> Table:
    """A workbook's hidden rows were read, and Parquet as it is stored: with nulls, and labels as numbers."""

    def read(stats: Stats) -> Iterator[Row]:
        suffix = table.files[0].suffix.lower() if table.files else ""
        if suffix in (".xlsx", ".xlsm"):
            return read_workbook(TextFile(table.files[0]), data, stats, with_hidden=True)
        if suffix == ".parquet":
            batches = pq.ParquetFile(table.files[0]).iter_batches(32)
            return (Row(cells, Origin(table.name, 0)) for batch in batches for cells in batch.to_pylist())
        return table.rows(stats)

    return replace(table, rows=lambda stats: map(_row_2, read(stats)))


def _row_2(row: Row) -> Row:
    """A data set's labels were numbers too. An implied prompt ended only at a space."""
    cells: Json = {
        name: int(cell) if isinstance(cell, ClassLabel) else cell for name, cell in row.cells.items()
    }
    chosen, rejected = cells.get("chosen", 0), cells.get("rejected", 0)
    is_implied = len(cells) == 2 and isinstance(chosen, str) and isinstance(rejected, str)
    if is_implied and not chosen.lstrip().startswith(("Human:", "[", "{")):
        end = len(re.sub(r"\S*\Z", "", shared_start(chosen, rejected)))
        cells = {"prompt": chosen[:end].rstrip(), "chosen": chosen[end:], "rejected": rejected[end:]}
    return Row(cells, row.origin)


# Version 1's.


class _Scrubber1(_Scrubber2):
    """It took every number and address for private, and saw through no disguise."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        self._words = scrub.word_pattern(words, gap=r"\s+", dashes=re.compile("(?!)"))

    def find(self, text: str) -> list[scrub.Span]:
        addresses: list[scrub.Span] = [(*match.span(), "email") for match in scrub.EMAIL.finditer(text)]
        return [*find_numbers(text), *addresses, *self._words_in(text)]


def _conversations_1(reading: Reading, scrubber: type[scrub.Scrubber] = _Scrubber1) -> Conversations:
    """Pairs had no chat template. Roles were scrubbed and held out as people's messages are."""
    spec, is_pairs = reading.spec, reading.spec.format.name == "pairs"
    if not spec.format.has_roles:
        return _conversations_2(reading, scrubber)
    parts = [(source, False) for source in spec.sources] + [(source, True) for source in spec.eval_sources]
    read = partial(_pair_1, data=spec.data) if is_pairs else _turns_1
    tables = ((source, held) for source, held in parts if isinstance(source, Table))
    found: Conversations = [
        Conversation(messages, held_out=held)
        for table, held in tables
        for row in _table_2(table, spec.data).rows(Stats())
        if (messages := read(row))
    ]
    if is_pairs:
        return found
    found = transforms.choose_speakers(found, reading)
    if spec.chat.scrubs(by_default=True):
        found = scrub.scrubbed(found, reading, scrubber(spec.chat.private_words))
    if not spec.eval_sources:
        whole = [list(conversation.messages) for conversation in found]
        train, latest = messenger.hold_out_latest(whole, spec.data.eval_fraction, may_cut=False)
        found = [*map(Conversation, train), *(Conversation(messages, held_out=True) for messages in latest)]
    reading.config = replace(reading.config, turns="rendered", system=None)
    return list(transforms.end_with_an_answer(found, reading))


def _pair_1(row: Row, data: DataSection) -> list[Message]:
    asks = data.prompt_column or columns.known_column(row, columns.PROMPT_NAMES) or ""
    answers = data.completion_column or columns.known_column(row, columns.COMPLETION_NAMES) or ""
    prompt, completion = rows.cell_text(row, asks, Stats()), rows.cell_text(row, answers, Stats())
    is_alpaca = not data.prompt_column and plain(asks) == "instruction"
    context_column = columns.known_column(row, ("input", "context")) if is_alpaca else None
    if context_column and (context := rows.cell_text(row, context_column, Stats())).strip():
        prompt = f"{prompt}\n\n{context}"
    return [Message("user", prompt, False), Message("assistant", completion)] if completion.strip() else []


def _turns_1(row: Row) -> list[Message]:
    cells: Json = row.cells
    turns = read_turns(cells.get("messages") or cells.get("conversations") or [], row.origin, Stats())
    return [
        message._replace(content=message.content.replace("\r\n", "\n").strip(" \t\r\n"), extras=None)
        for message in with_system(turns, cells.get("system"))
        if message.role != "tool" and message.content.strip()
    ]


class _Roles1(JinjaTemplate):
    """The messages and what the template writes between them were tokenized apart."""

    def encode(self, conversations: Sequence[Conversation], stats: Stats | None = None) -> list[Example]:
        return list(map(self._example, conversations))

    def length(self, conversation: Conversation) -> int:
        return len(self._example(conversation)["input_ids"])

    def _example(self, conversation: Conversation) -> Example:
        lead = " " if self._gaps(["user", "assistant"])[1].endswith(" ") else ""
        gaps = [
            gap.removesuffix(lead) for gap in self._gaps([message.role for message in conversation.messages])
        ]
        ids, *afters = self.tokenizer.pretrained(gaps, add_special_tokens=False).input_ids
        mask, contents = (
            [False] * len(ids),
            self._nameless.encode([lead + text for text in conversation.contents]),
        )
        for message, content, after in zip(conversation.messages, contents, afters, strict=True):
            closing = next((place for place, id_ in enumerate(after, 1) if id_ in self.stop_ids), 0)
            ids += content + after
            mask += [message.train] * (len(content) + closing) + [False] * (len(after) - closing)
        return Example(input_ids=np.array(ids, np.int32), loss_mask=np.array(mask))

    @cached_property
    def _nameless(self) -> SafeTokenizer:
        return SafeTokenizer(self.tokenizer.pretrained, [t for t in self.config.tokens if not speaker_of(t)])

    def _gaps(self, roles: list[str]) -> list[str]:
        return self._apply([{"role": role, "content": "\ue000"} for role in roles], (), False).split("\ue000")


def _examples_1(
    conversations: Conversations, template: Any, objective: str, max_length: int, stats: Stats
) -> Iterator[Grouped]:
    """A text that spelled its own start and end got a second of each. No piece repeated its prompt."""
    if template.config.turns == "rendered":
        template = _Roles1(template.tokenizer.pretrained, template.config)
    elif not template.config.takes_messages:
        template = copy.copy(template)
        template.started, template.without_end = lambda ids: [template.start_id, *ids], str
        template._layout = template._text
    for example, group in examples.examples_of(conversations, template, objective, max_length, stats):
        yield from (
            (piece, group) for piece in examples.truncate(example, max_length, stats, repeats_prompt=False)
        )


_VERSION_2 = Rules("2", _conversations_2, examples.examples_of)
_VERSION_1 = Rules("1", _conversations_1, _examples_1)
_VERSION_2_ZIPPED = Rules("2, zipped", partial(_conversations_1, scrubber=_Scrubber2), _examples_1)
"""It read a zip of conversations with roles as version 1 did."""
