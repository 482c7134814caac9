"""Tokenized data as people see it: its counts, its lengths, and examples with the learned tokens marked."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from lorakit.display.console import console, counted, facts, harmless, size

if TYPE_CHECKING:
    from lorakit.data.prepare import TokenizedData
    from lorakit.data.records import Example
    from lorakit.data.tokenizer import SafeTokenizer
    from lorakit.privacy.scrub import Kind
    from lorakit.results import ChatFacts

SHOWN_EXAMPLES = 3
SHOWN_CHARACTERS = 300
SHOWN_SPEAKERS = 30
BINS = 8
BAR_WIDTH = 40


def data_facts(data: "TokenizedData") -> list[tuple[str, str]]:
    train, held_out = data.train, data.validation
    aside = f"{counted(len(held_out), 'example')}, {held_out.token_count:,} tokens" if held_out else ""
    dropped = "; ".join(f"{reason}: {count:,}" for reason, count in data.dropped.items())
    return [
        ("format", data.template.config.format),
        *(_chat_facts(data.chat) if data.chat else []),
        ("examples", f"{len(train):,}" + ", each with a chosen and a rejected answer" * train.has_rejected),
        ("tokens", f"{train.token_count:,}"),
        ("learned tokens", f"{train.target_count:,} ({train.target_count / train.token_count:.0%})"),
        ("longest", f"{data.longest:,} tokens (max_length is {data.max_length:,})"),
        ("held out", aside or "nothing"),
        ("dropped", dropped or "nothing"),
        ("cache size", size(data.cache_bytes)),
    ]


def show_data(data: "TokenizedData") -> None:
    """Draw the whole preview on stdout."""
    repeats = [("duplicates", counted(data.duplicates, "training example"))]
    overlap = [("overlap", counted(data.overlap, "held-out example"))] if data.validation else []
    facts(data_facts(data) + repeats + overlap, stderr=False)
    screen = console(stderr=False)
    if data.chat:
        _counts(screen, "Messages by person", data.chat.speakers)
        _counts(screen, "Frequent lines, which may be the app's placeholders", data.chat.frequent_lines)
    _heading(screen, "Examples by their length in tokens")
    _histogram(screen, data)
    coloured = screen.is_terminal and bool(screen.color_system) and not screen.no_color
    legend = "green" if coloured else "in [[ ]]"
    count = len(data.train)
    for index in sorted({count * step // SHOWN_EXAMPLES for step in range(SHOWN_EXAMPLES)}):
        _heading(screen, f"Example {index + 1:,} (what is learned is {legend})")
        example = data.train.dataset[index]
        screen.print(_marked(example, data.template.tokenizer, coloured, screen.encoding))
        if rejected := example.get("rejected"):
            screen.print("With the rejected answer", style="bold")
            screen.print(_marked(rejected, data.template.tokenizer, coloured, screen.encoding))


def show_replaced(replaced: Counter[tuple["Kind", str]]) -> None:
    """Each value that scrubbing replaced, so that one which is no secret is seen."""
    screen = console(stderr=False)
    for kind in dict.fromkeys(kind for kind, _ in sorted(replaced)):
        counts = {value: count for (each, value), count in replaced.most_common() if each == kind}
        _counts(screen, f"Scrubbed: {kind}", counts, rest="")


def _chat_facts(chat: "ChatFacts") -> list[tuple[str, str]]:
    span = f", from {chat.first[:10]} to {chat.last[:10]}" if chat.first and chat.last else ""
    replaced = "; ".join(f"{kind}: {count:,}" for kind, count in (chat.replaced or {}).items())
    return [
        ("read as", ", ".join(chat.apps)),
        ("messages", f"{sum(chat.speakers.values()):,}{span}"),
        (
            "chats",
            f"{chat.chats:,} (conversations: {chat.conversations:,}; speakers: {len(chat.speakers):,})",
        ),
        (
            "scrubbed",
            "nothing, as chat.scrub is not on" if chat.replaced is None else replaced or "nothing found",
        ),
    ]


def _counts(screen: Console, title: str, counts: dict[str, int], rest: str = ", which --json lists") -> None:
    if not counts:
        return
    _heading(screen, title)
    rows = [(f"{count:>11,}", _shortened(text)) for text, count in counts.items()]
    if len(rows) > SHOWN_SPEAKERS:
        rows[SHOWN_SPEAKERS:] = [("", f"and {len(rows) - SHOWN_SPEAKERS:,} more{rest}")]
    facts(rows, stderr=False)


def _heading(screen: Console, title: str) -> None:
    screen.print(f"\n{title}", style="bold")


def _histogram(screen: Console, data: "TokenizedData") -> None:
    import numpy as np

    lengths = data.train.lengths
    low, high = int(lengths.min()), int(lengths.max())
    step = (high - low) // BINS + 1
    counts = np.bincount((lengths - low) // step).tolist()
    block = "#" if screen.options.ascii_only else "█"
    for start, count in zip(range(low, high + 1, step), counts, strict=True):
        span = f"{start}-{min(start + step - 1, high)}" if step > 1 and start < high else str(start)
        bar = block * -(-BAR_WIDTH * count // max(counts))  # Rounded up, so that a lone outlier shows.
        screen.print(Text.assemble(f"{span:>11} {count:>9,} ", (bar, "cyan")))


def spans(example: "Example", tokenizer: "SafeTokenizer") -> list[tuple[str, bool]]:
    """The example's text, with its special tokens spelled out, in runs that are learned or not."""
    tokens = zip(example["input_ids"].tolist(), example["loss_mask"].tolist(), strict=True)
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    return [
        (tokenizer.decode((id_ for id_, _ in run), continues=place > 0), learned)
        for place, (learned, run) in enumerate(runs)
    ]


def _marked(example: "Example", tokenizer: "SafeTokenizer", coloured: bool, encoding: str) -> Text:
    marked = Text()
    for whole, learned in spans(example, tokenizer):
        text = harmless(_shortened(whole)).encode(encoding, "backslashreplace").decode(encoding)
        marked.append(f"[[{text}]]" if learned and not coloured else text, "green" if learned else "dim")
    return marked


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    hidden = len(text) - 2 * half
    return f"{text[:half]} ({hidden:,} characters not shown) {text[-half:]}" if hidden > half else text
