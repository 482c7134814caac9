"""A corpus as people see it: its counts, its lengths, and examples with the learned tokens marked."""

import itertools
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from lorakit.display.console import console, facts, harmless, size

if TYPE_CHECKING:
    from lorakit.data.codec import Codec
    from lorakit.data.corpus import Corpus
    from lorakit.data.example import Example

SHOWN_EXAMPLES = 3
SHOWN_CHARACTERS = 300
BINS = 8
BAR_WIDTH = 40


def corpus_facts(corpus: "Corpus") -> list[tuple[str, str]]:
    train, held_out = corpus.train, corpus.eval
    dropped = "; ".join(f"{reason}: {count:,}" for reason, count in corpus.dropped.items())
    return [
        ("format", corpus.template.layout.format),
        ("examples", f"{len(train):,}"),
        ("tokens", f"{train.token_count:,}"),
        ("learned tokens", f"{train.target_count:,} ({train.target_count / train.token_count:.0%})"),
        ("longest", f"{corpus.longest:,} tokens (max_length is {corpus.max_length:,})"),
        (
            "held out",
            f"{len(held_out):,} examples, {held_out.token_count:,} tokens" if held_out else "nothing",
        ),
        ("dropped", dropped or "nothing"),
        ("cache size", size(corpus.cache_bytes)),
    ]


def show_corpus(corpus: "Corpus") -> None:
    """Draw the whole preview on stdout."""
    repeats = [("duplicates", f"{corpus.duplicates:,} training examples")]
    overlap = [("overlap", f"{corpus.overlap:,} held-out examples")] if corpus.eval else []
    facts(corpus_facts(corpus) + repeats + overlap, stderr=False)
    screen = console(stderr=False)
    _heading(screen, "Examples by their length in tokens")
    _histogram(screen, corpus)
    coloured = screen.is_terminal and bool(screen.color_system) and not screen.no_color
    legend = "green" if coloured else "in [[ ]]"
    count = len(corpus.train)
    for index in sorted({count * step // SHOWN_EXAMPLES for step in range(SHOWN_EXAMPLES)}):
        _heading(screen, f"Example {index + 1:,} (what is learned is {legend})")
        screen.print(_marked(corpus.train[index], corpus.template.codec, coloured, screen.encoding))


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
