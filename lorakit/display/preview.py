"""A corpus as people see it: its counts, its lengths, and examples with the learned tokens marked."""

import itertools
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from lorakit.display.console import console, counted, facts, harmless, size

if TYPE_CHECKING:
    from lorakit.data.codec import Codec
    from lorakit.data.corpus import ChatFacts, Corpus
    from lorakit.data.example import Example

SHOWN_EXAMPLES = 3
SHOWN_CHARACTERS = 300
SHOWN_SPEAKERS = 30
BINS = 8
BAR_WIDTH = 40


def corpus_facts(corpus: "Corpus") -> list[tuple[str, str]]:
    train, held_out = corpus.train, corpus.eval
    aside = f"{counted(len(held_out), 'example')}, {held_out.token_count:,} tokens" if held_out else ""
    dropped = "; ".join(f"{reason}: {count:,}" for reason, count in corpus.dropped.items())
    return [
        ("format", corpus.template.layout.format),
        *(_chat_facts(corpus.chat) if corpus.chat else []),
        ("examples", f"{len(train):,}"),
        ("tokens", f"{train.token_count:,}"),
        ("learned tokens", f"{train.target_count:,} ({train.target_count / train.token_count:.0%})"),
        ("longest", f"{corpus.longest:,} tokens (max_length is {corpus.max_length:,})"),
        ("held out", aside or "nothing"),
        ("dropped", dropped or "nothing"),
        ("cache size", size(corpus.cache_bytes)),
    ]


def show_corpus(corpus: "Corpus") -> None:
    """Draw the whole preview on stdout."""
    repeats = [("duplicates", counted(corpus.duplicates, "training example"))]
    overlap = [("overlap", counted(corpus.overlap, "held-out example"))] if corpus.eval else []
    facts(corpus_facts(corpus) + repeats + overlap, stderr=False)
    screen = console(stderr=False)
    if corpus.chat:
        _counts(screen, "Messages by person", corpus.chat.speakers)
        _counts(screen, "Frequent lines, which may be the app's placeholders", corpus.chat.frequent_lines)
    _heading(screen, "Examples by their length in tokens")
    _histogram(screen, corpus)
    coloured = screen.is_terminal and bool(screen.color_system) and not screen.no_color
    legend = "green" if coloured else "in [[ ]]"
    count = len(corpus.train)
    for index in sorted({count * step // SHOWN_EXAMPLES for step in range(SHOWN_EXAMPLES)}):
        _heading(screen, f"Example {index + 1:,} (what is learned is {legend})")
        screen.print(_marked(corpus.train[index], corpus.template.codec, coloured, screen.encoding))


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
            "nothing, as chat.scrub is off" if chat.replaced is None else replaced or "nothing found",
        ),
    ]


def _counts(screen: Console, title: str, counts: dict[str, int]) -> None:
    if not counts:
        return
    _heading(screen, title)
    rows = [(f"{count:>11,}", _shortened(text)) for text, count in counts.items()]
    if len(rows) > SHOWN_SPEAKERS:
        rows[SHOWN_SPEAKERS:] = [("", f"and {len(rows) - SHOWN_SPEAKERS:,} more, which --json lists")]
    facts(rows, stderr=False)


def _heading(screen: Console, title: str) -> None:
    screen.print(f"\n{title}", style="bold")


def _histogram(screen: Console, corpus: "Corpus") -> None:
    import numpy as np

    lengths = corpus.train.lengths
    low, high = int(lengths.min()), int(lengths.max())
    step = (high - low) // BINS + 1
    counts = np.bincount((lengths - low) // step).tolist()
    block = "#" if screen.options.ascii_only else "█"
    for start, count in zip(range(low, high + 1, step), counts, strict=True):
        span = f"{start}-{min(start + step - 1, high)}" if step > 1 and start < high else str(start)
        bar = block * -(-BAR_WIDTH * count // max(counts))  # Rounded up, so that a lone outlier shows.
        screen.print(Text.assemble(f"{span:>11} {count:>9,} ", (bar, "cyan")))


def _marked(example: "Example", codec: "Codec", coloured: bool, encoding: str) -> Text:
    marked = Text()
    tokens = zip(example.ids.tolist(), example.learned.tolist(), strict=True)
    for learned, run in itertools.groupby(tokens, key=lambda token: token[1]):
        text = harmless(_shortened(codec.decode(id_ for id_, _ in run)))
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        marked.append(f"[[{text}]]" if learned and not coloured else text, "green" if learned else "dim")
    return marked


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    hidden = len(text) - 2 * half
    return f"{text[:half]} ({hidden:,} characters not shown) {text[-half:]}" if hidden > half else text
