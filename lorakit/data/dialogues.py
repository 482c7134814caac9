"""Pairs and conversations with roles, on their way to the template: their layout, and the chat section."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lorakit.data.jinja import has_own_template
from lorakit.data.records import Conversation, Message, map_texts
from lorakit.data.tally import Tally
from lorakit.data.template import Template, TemplateConfig
from lorakit.data.tokens import speaker_token
from lorakit.data.turns import ROLES
from lorakit.errors import UserError
from lorakit.privacy.scrub import Scrubber
from lorakit.recipe import ChatSection
from lorakit.results import ChatFacts

if TYPE_CHECKING:
    from lorakit.data.messengers import People

_WITH_TOKENS = ("assistant", "user")


def choose_layout(template: Template, has_turns: bool, trained: bool, tally: Tally) -> TemplateConfig:
    """The model's own chat template. Else our plain one, with a token for each role unless it has pairs."""
    config = template.config
    if has_own_template(template.tokenizer.pretrained):
        tally.remark("The turns are laid out by the model's own chat template.")
        return replace(config, turns="rendered")
    if not has_turns and not {*_WITH_TOKENS} <= {*config.speakers}:
        return config
    if not trained:
        tokens = dict.fromkeys([*config.tokens, *map(speaker_token, _WITH_TOKENS)])
        speakers = dict.fromkeys([*_WITH_TOKENS, *config.speakers])
        config = replace(config, tokens=tuple(tokens), speakers=tuple(speakers))
    return replace(config, turns="rendered")


class Dialogues:
    """Conversations pass through it once. It then knows what they held."""

    def __init__(
        self, chat: ChatSection, inherited_system: str | None, source: str, tally: Tally, *, checks: bool
    ) -> None:
        """`checks` is for training data, in which every name and word of the chat section should occur."""
        self._inherited_system, self._source, self._tally, self._checks = (
            inherited_system,
            source,
            tally,
            checks,
        )
        self._chat = chat
        self.scrubber = Scrubber(chat.private_words) if chat.scrubs(by_default=False) else None
        self._roles: dict[str, str] = {}
        """By what the file calls them."""
        self._speakers, self._count = Counter[str](), 0
        self._systems: set[str | None] = set()

    def prepared(self, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        for conversation in conversations:
            if not (messages := self._messages(conversation.messages, self._tally)):
                self._tally.dropped["rows without an answer to learn"] += 1
                continue
            self._count += 1
            if not any(
                each.speaker not in ("system", "assistant") and (each.text.strip() or each.extras)
                for each in messages
            ):
                self._tally.counted["Rows with an empty prompt, which were kept"] += 1
            self._speakers.update(message.speaker for message in messages)
            if len(self._systems) < 2:
                self._systems.add(messages[0].text if messages[0].speaker == "system" else None)
            rejected = conversation.rejected and self._messages(conversation.rejected.messages, Tally())
            tools = conversation.tools
            yield Conversation(messages, tools, Conversation(rejected, tools) if rejected else None)

    def finish(self) -> str | None:
        """Refuses what could not be known sooner. Returns the system prompt, if all have the same."""
        if self._checks and (people := self._people()):
            people.check(self._roles)
        if not self._count:
            raise UserError(
                f"{self._source}: no message is left to learn. Data with roles needs turns by the assistant, "
                f"and this has {', '.join(sorted(self._roles)[:10])}. "
                "Check chat.rename, chat.learn and chat.leave_out."
            )
        if self.scrubber:
            self._tally.counted["Private values that were scrubbed"] = self.scrubber.counts.total()
        if unknown := sorted(self._speakers.keys() - ROLES.values())[:10]:
            self._tally.remark(
                "These roles are not known, and reach the template as they are: "
                f"{', '.join(map(repr, unknown))}. chat.rename makes them the user or the assistant."
            )
        if self._checks:
            count_idle_words(self._chat, self.scrubber, self._tally)
        if len(self._systems) > 1:
            self._tally.remark("The rows differ in their system prompts, so none is saved as the default.")
            return None
        return next(iter(self._systems))

    def facts(self) -> ChatFacts:
        replaced = (
            {str(kind): count for kind, count in self.scrubber.counts.items()} if self.scrubber else None
        )
        return ChatFacts(
            apps=["messages with roles"],
            chats=self._count,
            conversations=self._count,
            first=None,
            last=None,
            speakers=dict(self._speakers.most_common()),
            frequent_lines={},
            replaced=replaced,
        )

    def _people(self) -> "People | None":
        if not (self._chat.rename or self._chat.leave_out or self._chat.learn):
            return None
        from lorakit.data.messengers import People

        return People.of(self._chat, self._roles)

    def _messages(self, written: Sequence[Message], tally: Tally) -> list[Message]:
        """Up to the last one that is learned."""
        messages = list(written)
        self._roles.update((each.alias or each.speaker, each.speaker) for each in messages)
        if people := self._people():
            messages, left_out = people.apply(replace(m, speaker=m.alias or m.speaker) for m in messages)
            tally.dropped["messages (chat.leave_out)"] += left_out
            if not self._chat.learn:  # Whoever is renamed to the assistant is learned.
                were = {
                    message.text
                    for message in written
                    if message.speaker == "assistant" and not message.learned
                }
                messages = [
                    replace(m, learned=m.speaker == "assistant" and m.text not in were) for m in messages
                ]
        for place, message in enumerate(messages):
            if message.learned and not (message.text.strip() or message.extras):
                tally.counted["Empty answers, which are not learned"] += 1
                messages[place] = replace(message, learned=False)
        end = max((place + 1 for place, message in enumerate(messages) if message.learned), default=0)
        tally.dropped["messages (context that nothing learned follows)"] += len(messages) - end if end else 0
        messages = messages[:end]
        if messages and self._inherited_system and messages[0].speaker != "system":
            tally.counted["Rows that were given the system prompt that the model was trained with"] += 1
            messages = list(Conversation(messages).with_system(self._inherited_system).messages)
        return [map_texts(each, self.scrubber.scrub_text) for each in messages] if self.scrubber else messages


def count_idle_words(chat: ChatSection, scrubber: Scrubber | None, tally: Tally) -> None:
    if not scrubber:
        tally.counted["Entries of chat.private_words that hide nothing, as chat.scrub is off"] = len(
            chat.private_words
        )
    elif unmatched := scrubber.unmatched_words():
        # By their place in the list, since a misspelt private word is still private.
        places = ", ".join(f"#{place}" for place in unmatched[:10]) + (", ..." if len(unmatched) > 10 else "")
        what = f"Entries of chat.private_words that match nothing ({places}; check their spelling)"
        tally.counted[what] = len(unmatched)
