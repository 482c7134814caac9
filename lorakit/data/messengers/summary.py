"""What was understood from an export, for a person to check."""

from collections import Counter
from collections.abc import Sequence

from lorakit.chats.export import is_dated
from lorakit.data.records import Message
from lorakit.results import ChatFacts

# People repeat "ok" and "good night". An app repeats longer phrases, or brackets them.
_SHORTEST_PHRASE = 12
_FEWEST_REPEATS = 3


def summarise(
    messages: Sequence[Message], apps: list[str], conversations: int, replaced: dict[str, int] | None
) -> ChatFacts:
    times = [message.time for message in messages if message.time and is_dated(message.time)]
    lines = Counter(message.text for message in messages if _could_be_placeholder(message.text))
    return ChatFacts(
        apps=apps,
        chats=len({message.chat for message in messages}),
        conversations=conversations,
        first=min(times).isoformat() if times else None,
        last=max(times).isoformat() if times else None,
        speakers=dict(Counter(message.speaker for message in messages).most_common()),
        frequent_lines={line: count for line, count in lines.most_common(5) if count >= _FEWEST_REPEATS},
        replaced=replaced,
    )


def _could_be_placeholder(text: str) -> bool:
    bracketed = text.startswith(("<", "[", "(")) and text.endswith((">", "]", ")"))
    # Bytes, because a phrase in Chinese has few characters.
    return "\n" not in text and (bracketed or len(text.encode(errors="replace")) >= _SHORTEST_PHRASE)
