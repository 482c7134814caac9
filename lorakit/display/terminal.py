"""What the terminal shows of a run: its data, with the learned tokens marked, and training as it happens."""

import logging
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.text import Text

from lorakit.console import Progress, aligned, counted, harmless, size, write
from lorakit.results import ChatFacts, PreviewResult, measures_in

logger = logging.getLogger(__name__)

SHOWN_EXAMPLES = 3
SHOWN_CHARACTERS = 300
SHOWN_COUNTS = 30
BINS = 8
BAR_WIDTH = 40

Spans = Sequence[tuple[str, bool]]
"""An example's text in pieces, each with whether it is in the loss mask."""


def data_facts(data: PreviewResult) -> list[tuple[str, str]]:
    held_out = f"{counted(data.eval_examples, 'example')}, {data.eval_tokens:,} tokens"
    sides = ", each with a chosen and a rejected answer" if data.has_rejected else ""
    return [
        ("format", data.format),
        *(_chat_facts(data.chat) if data.chat else []),
        ("examples", f"{data.examples:,}{sides}"),
        ("tokens", f"{data.tokens:,}"),
        ("learned tokens", f"{data.target_tokens:,} ({data.target_tokens / data.tokens:.0%})"),
        ("longest", f"{data.longest:,} tokens (max_length is {data.max_length:,})"),
        ("answers", f"{data.answers} (data.answers sets that)"),
        ("held out", held_out if data.eval_examples else "nothing"),
        ("dropped", _listed(data.dropped) or "nothing"),
        ("cache size", size(data.cache_bytes)),
    ]


def show_preview(
    data: PreviewResult, lengths: Sequence[int], example: Callable[[int], Sequence[Spans]]
) -> None:
    """`example` gives a training example by its index, and after it its rejected side if it has one."""
    rows = [*data_facts(data), ("duplicates", counted(data.duplicates, "training example"))]
    if data.eval_examples:
        rows.append(("overlap", counted(data.overlap, "held-out example")))
    write(aligned(rows) + "\n")
    if data.chat:
        _show_counts("Messages by person", data.chat.speakers)
        _show_counts("Frequent lines, which may be the app's placeholders", data.chat.frequent_lines)
    _show_histogram(lengths)

    screen = Console(file=sys.stdout, soft_wrap=True)
    coloured = screen.is_terminal and bool(screen.color_system) and not screen.no_color
    for index in sorted({data.examples * step // SHOWN_EXAMPLES for step in range(SHOWN_EXAMPLES)}):
        write(f"\nExample {index + 1:,} (what is learned is {'green' if coloured else 'in [[ ]]'})\n")
        chosen, *rejected = example(index)
        screen.print(_marked(chosen, coloured))
        for spans in rejected:
            write("With the rejected answer\n")
            screen.print(_marked(spans, coloured))


def show_replaced(replaced: Counter[tuple[Any, str]]) -> None:
    """Each value that scrubbing replaced, with its kind, so that one which is no secret is seen."""
    for kind in sorted({kind for kind, _ in replaced}):
        counts = {value: count for (its_kind, value), count in replaced.most_common() if its_kind == kind}
        _show_counts(f"Scrubbed: {kind}", counts, rest="")


def _chat_facts(chat: ChatFacts) -> list[tuple[str, str]]:
    span = f", from {chat.first[:10]} to {chat.last[:10]}" if chat.first and chat.last else ""
    scrubbed = "nothing, as chat.scrub is not on" if chat.replaced is None else _listed(chat.replaced)
    return [
        ("read as", ", ".join(chat.apps)),
        ("messages", f"{sum(chat.speakers.values()):,}{span}"),
        (
            "chats",
            f"{chat.chats:,} (conversations: {chat.conversations:,}; speakers: {len(chat.speakers):,})",
        ),
        ("scrubbed", scrubbed or "nothing found"),
    ]


def _listed(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in counts.items())


def _show_counts(title: str, counts: Mapping[str, int], rest: str = ", which --json lists") -> None:
    rows = [(f"{count:>11,}", shortened(text, SHOWN_CHARACTERS)) for text, count in counts.items()]
    if len(rows) > SHOWN_COUNTS:
        rows[SHOWN_COUNTS:] = [("", f"and {len(rows) - SHOWN_COUNTS:,} more{rest}")]
    if rows:
        write(f"\n{title}\n{aligned(rows)}\n")


def _show_histogram(lengths: Sequence[int]) -> None:
    low, high = min(lengths), max(lengths)
    step = (high - low) // BINS + 1
    counts = Counter(length - (length - low) % step for length in lengths)
    block = "█" if (sys.stdout.encoding or "utf-8").lower().startswith("utf") else "#"
    write("\nExamples by their length in tokens\n")
    for start in range(low, high + 1, step):
        span = f"{start}-{min(start + step - 1, high)}" if step > 1 and start < high else str(start)
        width = math.ceil(BAR_WIDTH * counts[start] / max(counts.values()))  # Up, so a lone outlier shows.
        write(f"{span:>11} {counts[start]:>9,} {block * width}\n")


def _marked(spans: Spans, coloured: bool) -> Text:
    marked = Text()
    for whole, learned in spans:
        text = harmless(shortened(whole, SHOWN_CHARACTERS))
        marked.append(f"[[{text}]]" if learned and not coloured else text, "green" if learned else "dim")
    return marked


def shortened(text: str, length: int) -> str:
    half, hidden = length // 2, len(text) - length
    return f"{text[:half]} ({hidden:,} characters not shown) {text[-half:]}" if hidden > half else text


class TrainingProgress(Progress):
    """Training as it happens: the bar, with evaluations and samples above it."""

    def __init__(self, step: int, total_steps: int) -> None:
        super().__init__("step", total_steps, done=step, delay=0)
        self._steps: deque[dict[str, Any]] = deque(maxlen=20)

    def show(self, event: dict[str, Any]) -> None:
        """Take in an event of the run's history."""
        # Ctrl-C also ends the `tee` that we may be writing to, and the step has yet to be saved.
        with suppress(OSError):
            self._show(event)

    def _show(self, event: dict[str, Any]) -> None:
        if "loss" in event:
            self._show_step(event)
        if event.get("epoch_loss") is not None:
            logger.info(f"Mean training loss in epoch {event['epoch']}: {event['epoch_loss']:.4f}")
        if "eval_loss" in event:
            when = f"after step {event['step']}" if event["step"] else "before training"
            figures = [f"perplexity {event['eval_perplexity']:,.2f}"]
            figures += [f"{name.replace('_', ' ')} {value:.3f}" for name, value in measures_in(event).items()]
            logger.info(f"Held-out loss {when}: {event['eval_loss']:.4f} ({', '.join(figures)})")
        # The first and the last samples are shown side by side at the end.
        if 0 < event["step"] < self.total:
            for prompt, text in event.get("samples", {}).items():
                logger.info(f"  {_one_line(prompt)} » {_one_line(text)}")

    def _show_step(self, event: dict[str, Any]) -> None:
        if not self._steps:  # The evaluation before it says nothing about the pace.
            self._recent = deque(
                [(time.monotonic() - event["seconds"], event["step"] - 1)], self._recent.maxlen
            )
        self._steps.append(event)
        loss = math.nan if event["loss"] is None else event["loss"]
        speed = sum(step["tokens"] for step in self._steps) / sum(step["seconds"] for step in self._steps)
        self.update(event["step"], f"loss {loss:.3f}", f"{speed:,.0f} tokens/s")


def show_before_and_after(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    for prompt, text in after.items():
        earlier = [("before", _one_line(before[prompt]))] if prompt in before else []
        logger.info("\n" + aligned([("prompt", _one_line(prompt)), *earlier, ("after", _one_line(text))]))


def _one_line(text: str) -> str:
    return text.strip(" ").replace("\n", " ↵ ")
