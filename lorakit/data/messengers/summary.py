"""What was understood from an export, for a person to check."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from lorakit.data.records import Message

# People repeat "ok" and "good night". An app repeats longer phrases, or brackets them.
_SHORTEST_PHRASE = 12
_FEWEST_REPEATS = 3


@dataclass(frozen=True)
class Summary:
    chats: int
    first: datetime | None
    last: datetime | None
    speakers: dict[str, int]
    """Messages per person, the most talkative first."""
    frequent_lines: dict[str, int]
    """Repeated messages that may be placeholders in a language that the readers do not know."""


def summarise(messages: Sequence[Message], most_lines: int = 5) -> Summary:
    times = [message.time for message in messages if message.time]
    lines = Counter(message.text for message in messages if _could_be_placeholder(message.text))
    return Summary(
        chats=len({message.chat for message in messages}),
        first=min(times, default=None),
        last=max(times, default=None),
        speakers=dict(Counter(message.speaker for message in messages).most_common()),
        frequent_lines={
            line: count for line, count in lines.most_common(most_lines) if count >= _FEWEST_REPEATS
        },
    )


def _could_be_placeholder(text: str) -> bool:
    bracketed = text.startswith(("<", "[", "(")) and text.endswith((">", "]", ")"))
    # Bytes, because a phrase in Chinese has few characters.
    return "\n" not in text and (bracketed or len(text.encode(errors="replace")) >= _SHORTEST_PHRASE)
