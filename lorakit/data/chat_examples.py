"""From chats to cached examples. Who gets a token depends on the data, so that is cached with them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.data.cache import Summary, cached, write_entry
from lorakit.data.chat_messages import Chats, chosen_chats, scrubbed
from lorakit.data.chat_template import has_own_template
from lorakit.data.corpus import ChatFacts, Parts
from lorakit.data.encoder import Encoder, Keyed
from lorakit.data.framing import speaker_token
from lorakit.data.messengers import Conversation, hold_out_latest, split_conversations, summarise
from lorakit.data.records import Message
from lorakit.data.sources.opening import Source
from lorakit.data.tally import Tally
from lorakit.data.template import Layout, Template
from lorakit.data.tokens import MAX_TOKEN_CHARACTERS, add_tokens
from lorakit.errors import UserError
from lorakit.recipe.keys import ChatSection, DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A token's row is learned from its own turns alone. For someone who hardly speaks, the name says more.
FREQUENT_MESSAGES = 10
FREQUENT_SHARE = 0.05
MAX_SPEAKER_TOKENS = 200


@dataclass(frozen=True)
class ChatEncoding:
    """Everything that decides a chat's examples."""

    sources: Sequence[Source]
    eval_sources: Sequence[Source]
    data: DataSection
    chat: ChatSection
    tokenizer: "PreTrainedTokenizerBase"
    layout: Layout
    """With the tokens that the tokenizer has so far."""
    max_length: int
    trained: bool
    """The model is finished: it gets no more tokens, and what `chat` lists need not be in this data."""

    def parts(self) -> Parts:
        """Adds the speakers' tokens to the tokenizer."""
        settings = [asdict(self.chat), self.data.eval_fraction, len(self.sources), self.trained]
        examples, summary = cached(
            [*self.sources, *self.eval_sources],
            self.data,
            Template(self.tokenizer, self.layout),
            [*settings, self.max_length, self.tokenizer.chat_template],
            self._write,
        )
        found = summary.chat
        train, held_out = examples[: found["train_count"]], examples[found["train_count"] :]
        template = self._template(Layout.from_json(found["layout"]))
        return Parts(
            template, train, held_out or None, found["prompts"], summary, ChatFacts(**found["facts"])
        )

    def _template(self, layout: Layout) -> Template:
        add_tokens(self.tokenizer, layout.tokens)
        return Template(self.tokenizer, layout)

    def _write(self, path: Path) -> Summary:
        tally = Tally()
        written = chosen_chats(
            self.sources, self.eval_sources, self.data, self.chat, tally, check_names=not self.trained
        )
        chats, replaced = scrubbed(written, self.chat, Tally() if self.trained else tally)
        train, held_out = self._conversations(chats, tally)
        layout = self._layout(chats.role_based, itertools.chain(*train), tally)
        encoder = Encoder(self._template(layout), self.data, self.max_length, tally)
        found: dict[str, Any] = {
            "train_count": 0,
            "layout": asdict(layout),
            "facts": asdict(_facts(chats, len(train) + len(held_out), replaced)),
            "prompts": _sample_prompts(layout, held_out or train),
        }

        def both_parts() -> Iterator[Keyed]:
            for keyed in encoder.conversations(train):
                found["train_count"] += 1
                yield keyed
            if not found["train_count"]:
                raise UserError("Every message to learn was held out. Lower data.eval_fraction.")
            yield from encoder.conversations(held_out)

        return replace(write_entry(path, both_parts(), encoder), chat=found)

    def _conversations(self, chats: Chats, tally: Tally) -> tuple[list[Conversation], list[Conversation]]:
        train, fraction = split_conversations(chats.train), self.data.eval_fraction
        if self.eval_sources and not any(message.learned for message in chats.held_out):
            tally.remark(
                f"{self.eval_sources[0].name}: no held-out message is of a kind that is learned, so nothing "
                "is evaluated. Check chat.learn and chat.leave_out."
            )
        if self.eval_sources or not fraction:
            return train, split_conversations(chats.held_out)
        train, held_out = hold_out_latest(train, fraction, may_cut=not chats.role_based)
        if not any(message.learned for message in itertools.chain(*held_out)):
            tally.remark(
                "The latest conversations hold nothing to measure. All is trained on, none evaluated."
            )
            return split_conversations(chats.train), []
        tally.remark(
            f"Held out the latest {sum(map(len, held_out)):,} of {len(chats.train):,} messages. "
            "data.eval_fraction sets that."
        )
        return train, held_out

    def _layout(self, role_based: bool, messages: Iterable[Message], tally: Tally) -> Layout:
        if role_based and has_own_template(self.tokenizer):
            tally.remark("The turns are laid out by the model's own chat template.")
            return replace(self.layout, turns="model")
        counts, learned = Counter[str](), Counter[str]()
        for message in messages:
            counts[message.speaker] += 1
            learned[message.speaker] += message.learned
        names = sorted(counts, key=lambda name: (-learned[name], -counts[name]))
        enough = 1 if role_based else min(FREQUENT_MESSAGES, FREQUENT_SHARE * counts.total())
        frequent = [] if self.trained else [speaker_token(name) for name in names if counts[name] >= enough]
        # Someone called |endoftext| or s must not be given a token that already means something.
        taken = self.tokenizer.get_vocab()
        new = [token for token in frequent if token not in taken and len(token) <= MAX_TOKEN_CHARACTERS]
        tokens = (*self.layout.tokens, *new[:MAX_SPEAKER_TOKENS])
        speakers = [name for name in names if speaker_token(name) in tokens]
        tally.counted["Speakers without a token, whose name is spelled out"] = len(names) - len(speakers)
        return replace(
            self.layout,
            tokens=tokens,
            speakers=tuple(dict.fromkeys([*speakers, *self.layout.speakers])),
            turns="roles" if role_based else "people",
        )


def _facts(chats: Chats, conversations: int, replaced: dict[str, int] | None) -> ChatFacts:
    summary = summarise([*chats.train, *chats.held_out])
    return ChatFacts(
        apps=chats.apps,
        chats=summary.chats,
        conversations=conversations,
        first=summary.first.isoformat() if summary.first else None,
        last=summary.last.isoformat() if summary.last else None,
        speakers=summary.speakers,
        frequent_lines=summary.frequent_lines,
        replaced=replaced,
    )


def _sample_prompts(layout: Layout, conversations: list[Conversation]) -> list[str]:
    if layout.turns == "people":
        return [speaker_token(name) for name in layout.speakers[:2]]
    openings = (next((m.text for m in each if m.speaker == "user"), "") for each in conversations[:50])
    return sorted(dict.fromkeys(filter(None, openings)), key=len)[:2]
