"""The format `chat`: a messenger's messages are read whole, renamed, scrubbed, and cut into conversations.

A training set with roles is called a chat too, but is read row by row, as pairs are.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.chats import apps as chat_apps
from lorakit.data import columns, split
from lorakit.data.chat_template import ModelTemplate, SpeakerTemplate
from lorakit.data.dialogues import count_idle_words
from lorakit.data.formats import Format, Pairs, Records
from lorakit.data.jinja import has_own_template
from lorakit.data.messengers import (
    ROLES,
    Export,
    People,
    hold_out_latest,
    read_role_rows,
    split_conversations,
    summarise,
)
from lorakit.data.records import Conversation, Message
from lorakit.data.sources.opening import ChatExport, Source, Table, empty_data
from lorakit.data.tally import Tally
from lorakit.data.template import Template, TemplateConfig
from lorakit.data.tokens import MAX_TOKEN_CHARACTERS, speaker_token
from lorakit.errors import UserError
from lorakit.privacy.scrub import Scrubber
from lorakit.recipe import TEMPLATE_KEYS, DataSection, Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A token's row is learned from its own turns alone. For someone who hardly speaks, the name says more.
FREQUENT_MESSAGES = 10
FREQUENT_SHARE = 0.05
MAX_SPEAKER_TOKENS = 200

Messages = list[Message]


class Chat(Format):
    summary = "messages with speakers"
    wants = "export"
    column_keys = ("text_column", "speaker_column")
    max_length = 256
    template_class = SpeakerTemplate
    hold_out = staticmethod(split.nothing)
    scrubber_class = Scrubber

    def recognise(self, source: Source, data: DataSection) -> str | None:
        if isinstance(source, Table) and source.first_row and columns.holds_messages(source.first_row, data):
            return "has lists of messages"
        return "looks like a chat export" if isinstance(source, ChatExport) else None

    def variant(self, sources: Sequence[Source], data: DataSection) -> Format:
        return Pairs(self.name) if isinstance(sources[0], Table) else self

    def records(self, sources: Sequence[Source], data: DataSection, tally: Tally) -> Iterator[Conversation]:
        """Chat by chat, as they were written."""
        chats = itertools.groupby(_export(sources, data, tally).messages, lambda message: message.chat)
        return (Conversation(list(messages)) for _, messages in chats)

    def read(
        self,
        sources: Sequence[Source],
        eval_sources: Sequence[Source],
        recipe: Recipe,
        template: Template,
        tally: Tally,
        *,
        trained: bool,
    ) -> Records:
        if unfit := [key for key in TEMPLATE_KEYS if getattr(recipe.data, key)]:
            raise UserError(f"A chat between people has no use for data.{unfit[0]}. Remove it.")
        export, later = chosen_messages(sources, eval_sources, recipe, tally, check_names=not trained)
        (messages, later), replaced = scrubbed(
            [export.messages, later], recipe, Tally() if trained else tally, self.scrubber_class
        )
        train, validation = split_conversations(messages), split_conversations(later)
        if eval_sources and not any(message.learned for message in later):
            tally.remark(
                f"{eval_sources[0].name}: no held-out message is of a kind that is learned, so nothing is "
                "evaluated. Check chat.learn and chat.leave_out."
            )
        if recipe.data.eval_fraction and not eval_sources:
            train, validation = _hold_out(train, recipe.data.eval_fraction, not export.role_based, tally)

        tokenizer = template.tokenizer.pretrained
        if export.role_based and has_own_template(tokenizer):
            tally.remark("The turns are laid out by the model's own chat template.")
            config = replace(template.config, turns="model")
        else:
            config = replace(template.config, turns="roles" if export.role_based else "people")
            config = _with_speakers(config, itertools.chain(*train), tokenizer, trained, tally)
        apps = export.apps or ["messages with roles"]
        return Records(
            map(Conversation, train),
            map(Conversation, validation),
            config,
            _sample_prompts(config, validation or train),
            summarise([*messages, *later], apps, len(train) + len(validation), replaced),
        )

    def template(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> Template:
        return (
            ModelTemplate(tokenizer, config)
            if config.turns == "model"
            else super().template(tokenizer, config)
        )


def chosen_messages(
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
    recipe: Recipe,
    tally: Tally,
    *,
    check_names: bool,
) -> tuple[Export, Messages]:
    """The messages, and those of data.eval: renamed, without those left out, and not yet scrubbed."""
    chat, export = recipe.chat, _export(sources, recipe.data, tally)
    later = _export(eval_sources, recipe.data, tally).messages if eval_sources else []
    speakers = {message.speaker for part in (export.messages, later) for message in part}
    roles = {name: ROLES.get(name.lower(), name.lower()) for name in speakers} if export.role_based else {}
    people = People.of(chat, roles)
    if check_names:
        people.check(speakers)
    (export.messages, left_out), (later, also_left_out) = people.apply(export.messages), people.apply(later)
    tally.dropped["messages (chat.leave_out)"] += left_out + also_left_out
    if not any(message.learned for message in export.messages):
        raise UserError(
            f"{sources[0].name}: no message is left to learn. Check chat.learn and chat.leave_out; "
            "data with roles needs turns by the assistant."
        )
    return export, later


def scrubbed(
    parts: list[Messages], recipe: Recipe, tally: Tally, scrubber_class: type[Scrubber] = Scrubber
) -> tuple[list[Messages], dict[str, int] | None]:
    """The same messages in the same order, and the replacements by kind: None if scrubbing is off."""
    chat = recipe.chat
    if not chat.scrubs(by_default=True):
        count_idle_words(chat, None, tally)
        return parts, None
    scrubber = scrubber_class(chat.private_words)
    parts = list(map(scrubber.scrub_messages, parts))
    count_idle_words(chat, scrubber, tally)
    return parts, {str(kind): count for kind, count in scrubber.counts.items()}


def _export(sources: Sequence[Source], data: DataSection, tally: Tally) -> Export:
    exports = [source for source in sources if isinstance(source, ChatExport)]
    if tables := [source.table for source in exports if source.table]:
        rows = (row for table in tables for row in table.rows(tally))
        return chat_apps.read_rows(rows, tables[0].name, data, tally)
    paths = [source.path for source in exports]
    export = chat_apps.read(paths, data, tally) if paths else Export(data, tally, role_based=True)
    for table in (source for source in sources if isinstance(source, Table)):
        read_role_rows(table.rows(tally), table.name, export)
    if not export.messages:
        raise empty_data(sources, tally)
    return export


def _hold_out(
    conversations: list[Messages], fraction: float, may_cut: bool, tally: Tally
) -> tuple[list[Messages], list[Messages]]:
    train, validation = hold_out_latest(conversations, fraction, may_cut=may_cut)
    if not any(message.learned for message in itertools.chain(*validation)):
        tally.remark("The latest conversations hold nothing to measure. All is trained on, none evaluated.")
        return conversations, []
    if not any(message.learned for message in itertools.chain(*train)):
        raise UserError("Every message to learn was held out. Lower data.eval_fraction.")
    held, total = (sum(map(len, part)) for part in (validation, conversations))
    tally.remark(f"Held out the latest {held:,} of {total:,} messages. data.eval_fraction sets that.")
    return train, validation


def _with_speakers(
    config: TemplateConfig,
    messages: Iterable[Message],
    tokenizer: "PreTrainedTokenizerBase",
    trained: bool,
    tally: Tally,
) -> TemplateConfig:
    counts, learned = Counter[str](), Counter[str]()
    for message in messages:
        counts[message.speaker] += 1
        learned[message.speaker] += message.learned
    names = sorted(counts, key=lambda name: (-learned[name], -counts[name]))
    enough = 1 if config.turns == "roles" else min(FREQUENT_MESSAGES, FREQUENT_SHARE * counts.total())
    frequent = [] if trained else [speaker_token(name) for name in names if counts[name] >= enough]
    # Someone called |endoftext| or s must not be given a token that already means something.
    taken = tokenizer.get_vocab()
    new = [token for token in frequent if token not in taken and len(token) <= MAX_TOKEN_CHARACTERS]
    tokens = (*config.tokens, *new[:MAX_SPEAKER_TOKENS])
    speakers = [name for name in names if speaker_token(name) in tokens]
    tally.counted["Speakers without a token, whose name is spelled out"] = len(names) - len(speakers)
    return replace(config, tokens=tokens, speakers=tuple(dict.fromkeys([*speakers, *config.speakers])))


def _sample_prompts(config: TemplateConfig, conversations: list[Messages]) -> list[str]:
    if config.turns == "people":
        return [speaker_token(name) for name in config.speakers[:2]]
    openings = (next((m.text for m in each if m.speaker == "user"), "") for each in conversations[:50])
    return sorted(dict.fromkeys(filter(None, openings)), key=len)[:2]
