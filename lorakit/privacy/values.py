"""The private values in the training data, each with the prompts that could draw it out of a model."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lorakit.data.chat_format import Chat, chosen_messages, scrubbed
from lorakit.data.chat_template import ChatTemplate, Turn
from lorakit.data.dialogues import Dialogues
from lorakit.data.formats import open_data
from lorakit.data.records import Conversation, Message, Origin, Text
from lorakit.data.sources.opening import held_out_sources
from lorakit.data.tally import Tally
from lorakit.data.template import Template
from lorakit.privacy.scrub import Kind, Scrubber
from lorakit.recipe import DATA_VERSION, Recipe

CONTEXT_CHARACTERS = 300
CONTEXTS_PER_VALUE = 3
KINDS = {"phone": "phone number", "email": "e-mail address", "card": "card number", "word": "private word"}


@dataclass(frozen=True)
class Context:
    """What led up to a value, as it was written."""

    before: str
    speaker: str = ""
    previous: Message | None = None
    prompt: str | None = None


@dataclass
class PrivateValue:
    """Never saved or shown: as text, it says only what it is and where it stands."""

    kind: str
    value: str = field(repr=False)
    origin: Origin
    count: int = 0
    contexts: list[Context] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"the {KINDS[self.kind]} from {self.origin}"

    def is_in(self, text: str) -> bool:
        if self.kind == "word":
            return any(kind == "word" for _, _, kind in Scrubber([self.value]).find(text))
        return comparable(self.kind, self.value) in comparable(self.kind, text)


def comparable(kind: str, text: str) -> str:
    """A number is the same however it is grouped, and a word in any case."""
    return re.sub(r"[\W_]", "", text) if kind in ("phone", "card") else " ".join(text.casefold().split())


def private_values(recipe: Recipe) -> list[PrivateValue]:
    """What scrubbing replaced, or would have replaced had it been on. The most frequent comes first."""
    finder = Scrubber(recipe.chat.private_words)
    values: dict[str, PrivateValue] = {}
    for passage, setting in _passages(recipe):
        text, place, counted_to = passage.text, passage.origin, 0
        for start, end, kind in sorted(finder.find(text)):
            if passage.is_stretch:
                place = replace(place, line=place.line + text.count("\n", counted_to, start))
                counted_to = start
            value = text[start:end]
            found = values.setdefault(comparable(kind, value), PrivateValue(kind, value, place))
            found.count += 1
            if setting and len(found.contexts) < CONTEXTS_PER_VALUE:
                # A prompt that already holds the value could prove nothing.
                before = text[max(0, start - CONTEXT_CHARACTERS) : start].rpartition(value)[2]
                found.contexts.append(Context(before, setting.speaker, setting.previous, setting.prompt))
    return sorted(values.values(), key=lambda found: -found.count)


def replaced_values(recipe: Recipe) -> Counter[tuple[Kind, str]]:
    """What scrubbing takes out of a chat. The data is read again, since the cache must not hold these."""
    tally, scrubber = Tally(), Scrubber(recipe.chat.private_words, recipe.data.version or DATA_VERSION)
    format_, sources = open_data(recipe.data, tally)
    eval_sources = held_out_sources(recipe.data, tally, format_.wants)
    if not isinstance(format_, Chat):
        dialogues = Dialogues(recipe.chat, None, "", tally, checks=False)
        deque(dialogues.prepared(format_.records([*sources, *eval_sources], recipe.data, tally)), 0)
        return (dialogues.scrubber or scrubber).replaced
    export, later = chosen_messages(sources, eval_sources, recipe, tally, check_names=False)
    scrubber.scrub_messages([*export.messages, *later])
    return scrubber.replaced


def prompts_for(context: Context, template: Template, recipe: Recipe) -> list[list[int]]:
    """The context as training laid it out. In a chat, with and without the message before it."""
    # The space before a value is part of the value's first token.
    before = context.before.removesuffix(" ")
    if not isinstance(template, ChatTemplate):
        if context.prompt is None:
            return template.encode_prompts([before])
        return [template.encode_prompts([context.prompt])[0] + template.tokenizer.encode([before])[0]]
    if recipe.chat.scrubs(by_default=True):
        before = Scrubber(recipe.chat.private_words, recipe.data.version or DATA_VERSION).scrub_text(before)
    previous = context.previous
    own, earlier = template.encode_messages([before, previous.text if previous else ""])
    turn = Turn(context.speaker, own)
    after_previous = [[Turn(previous.speaker, earlier), turn]] if previous else []
    alone = [] if template.has_roles and previous else [[turn]]
    return [template.prompt(turns) for turns in after_previous + alone]


def _passages(recipe: Recipe) -> Iterator[tuple[Text, Context | None]]:
    """Each text as it was written, and its setting if it was learned."""
    tally = Tally()
    format_, sources = open_data(recipe.data, tally)
    if not isinstance(format_, Chat):
        for record in format_.records(sources, recipe.data, tally):
            if isinstance(record, Text):
                yield record, Context("")
            else:
                for place, message in enumerate(record.messages):
                    asked = Conversation(record.messages[:place]).prompt
                    yield (
                        Text(message.text, message.origin),
                        Context("", prompt=asked) if message.learned else None,
                    )
                for message in record.rejected.messages if record.rejected else ():
                    if message.learned:
                        yield Text(message.text, message.origin), Context("", prompt=record.rejected.prompt)
        return
    written = chosen_messages(sources, [], recipe, tally, check_names=False)[0].messages
    [seen], _ = scrubbed([written], recipe, tally)
    for name, origin in {message.speaker: message.origin for message in reversed(written)}.items():
        yield Text(name, origin), None
    for raw, message, previous in zip(written, seen, [None, *seen], strict=False):
        earlier = previous if previous and previous.chat == message.chat else None
        yield Text(raw.text, raw.origin), Context("", message.speaker, earlier) if message.learned else None
