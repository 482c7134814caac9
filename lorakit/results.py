"""What the commands return, and how that reads in the terminal, in a notebook and as JSON."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lorakit.console import aligned, duration, harmless, size

Table = list[tuple[str, ...]]

_SHOWN_ROWS = 100
_CELL = '<td style="text-align: left; vertical-align: top; white-space: pre-wrap">{}</td>'
_SENTENCES = ("findings", "messages", "notices", "problems", "texts")
"""Lists that get a row for every item."""
_SHARES = ("exact_match", "valid_json", "preference_accuracy", "chosen_likelier")
"""Scores that count prompts, and so read best as percentages."""
_WHETHER_SEEN = {
    True: "which it was not trained on",
    False: "which it was trained on, so these figures flatter it",
    None: "which it may have been trained on",
}


@dataclass(frozen=True)
class Result:
    def table(self) -> Table:
        """The fields in words, a row for each."""
        shown = {name: value for name, value in asdict(self).items() if value is not None}
        return [row for name, value in shown.items() for row in self._rows(name, value)]

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        label = name.replace("_", " ")
        if name in _SENTENCES and value:
            yield from ((label.removesuffix("s"), _in_words(item)) for item in value)
        elif isinstance(value, dict):
            yield from ((f"{label}: {key}", _in_words(item)) for key, item in value.items())
        elif name.endswith("_mb"):
            yield label.removesuffix(" mb"), size(value * 2**20)
        elif name.endswith("_seconds"):
            yield label.replace("seconds", "time"), duration(value)
        else:
            yield label, _in_words(value)

    def to_text(self) -> str:
        """What the command line prints at the end."""
        return aligned(self.table()) + "\n"

    def to_json(self) -> str:
        return _without_nan(json.dumps(asdict(self)))

    def _repr_html_(self) -> str:
        rows = self.table()
        if len(rows) > _SHOWN_ROWS:
            rows[_SHOWN_ROWS:] = [("", f"and {len(rows) - _SHOWN_ROWS:,} more")]
        cells = ("".join(_CELL.format(escape(harmless(cell))) for cell in row) for row in rows)
        # Without these classes, Jupyter would typeset a text with two dollar signs as a formula.
        return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(cells)}</tr></table>'


class Streamed(Result):
    """Of a command that writes as it goes."""

    def to_text(self) -> str:
        return ""


@dataclass(frozen=True, kw_only=True)
class Scores(Result):
    """How good the answers are. Empty if nothing was scored."""

    scores: dict[str, float] = field(default_factory=dict)
    """By metric. BLEU and chrF run from 0 to 100, the others from 0 to 1."""
    base_scores: dict[str, float] = field(default_factory=dict)
    """Of the base model, or in `fit` of the model before the first step."""
    score_intervals: dict[str, list[float]] = field(default_factory=dict)
    """The two ends of each score's 95% interval."""
    base_score_intervals: dict[str, list[float]] = field(default_factory=dict)
    score_settings: dict[str, str] = field(default_factory=dict)
    scored_prompts: int = 0
    majority_share: float | None = None
    """If the answers are a few labels: the accuracy of always giving the commonest."""

    def score_label(self, name: str) -> str:
        return (
            "accuracy"
            if name == "exact_match" and self.majority_share is not None
            else name.replace("_", " ")
        )

    def table(self) -> Table:
        rows = super().table()
        if self.scored_prompts:
            rows.append(("scored prompts", f"{self.scored_prompts:,}"))
        for name in self.scores:
            label = self.score_label(name)
            rows.append((label, with_interval(name, self.scores, self.score_intervals)))
            if name in self.base_scores:
                rows.append(
                    (f"base {label}", with_interval(name, self.base_scores, self.base_score_intervals))
                )
            if name in self.score_settings:
                rows.append((f"{label} settings", self.score_settings[name]))
        if self.majority_share is not None:
            rows.append(("commonest label", f"{self.majority_share:.0%} of the prompts"))
        return rows

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        if name not in vars(Scores()):  # The scores come last, each with all that belongs to it.
            yield from super()._rows(name, value)


class Answer(TypedDict):
    """A line of a predictions file."""

    prompt: str
    prediction: str
    references: list[str]
    base_prediction: NotRequired[str]
    score: NotRequired[float]
    """Of this prediction alone, by the first metric."""
    seen: NotRequired[bool]
    """Whether the model was trained on this prompt."""


@dataclass(frozen=True, kw_only=True)
class FitResult(Scores):
    output: str
    steps: int
    kept_step: int
    """The step whose weights are in `output`. 0 is the model before training."""
    helped: bool | None = None
    """Whether training lowered the held-out loss. None if nothing was held out."""
    tokens: int
    """Trained on, over all steps. There is no padding among them."""
    train_loss: float | None
    """The mean over the last epoch's worth of steps."""
    eval_loss: float | None
    """Of the kept step. None without held-out data, like the two perplexities."""
    perplexity: float | None
    base_perplexity: float | None
    """Before the first step. Both leave out the tokens that the model had never learned."""
    tokens_per_second: float
    peak_memory_mb: int
    """In MiB: the process's resident memory, or what it allocated on a CUDA device."""


@dataclass(frozen=True, kw_only=True)
class DryRunResult(Result):
    steps: int
    expected_seconds: float
    tokens_per_second: float
    estimated_memory_mb: int
    peak_memory_mb: int


@dataclass(frozen=True, kw_only=True)
class ChatFacts:
    """What was understood from a chat's exports. It tells of the messages after scrubbing."""

    apps: list[str]
    chats: int
    conversations: int
    first: str | None
    """The time of the first message, in ISO 8601."""
    last: str | None
    speakers: dict[str, int]
    """Messages per person, the most talkative first."""
    frequent_lines: dict[str, int]
    """Repeated messages that may be placeholders in a language that the readers do not know."""
    replaced: dict[str, int] | None
    """Private values by kind. None if scrubbing is off."""


@dataclass(frozen=True)
class PreviewResult(Streamed):
    """The counts are of the training data, unless their name says otherwise."""

    format: str
    examples: int
    tokens: int
    target_tokens: int
    eval_examples: int
    eval_tokens: int
    eval_target_tokens: int
    max_length: int
    longest: int
    duplicates: int
    overlap: int
    dropped: dict[str, int]
    notices: list[str]
    cache_bytes: int
    chat: ChatFacts | None
    """Of all messages, the held-out ones too."""
    has_rejected: bool = False
    """Whether each example has a chosen and a rejected answer."""
    answers: str = ""
    """How the model will be asked, in words, such as: one of 77 labels."""


@dataclass(frozen=True)
class InitResult(Result):
    output: str
    format: str


@dataclass(frozen=True, kw_only=True)
class EvalResult(Scores):
    loss: float
    perplexity: float
    bits_per_byte: float
    """Comparable between tokenizers, as perplexity is not."""
    base_perplexity: float | None
    """None for a model that has no base."""
    tokens: int
    examples: int
    """Those that the figures above are of: all that were not trained on, if there are any."""
    held_out: bool | None
    """False if every example was trained on. None if the training data is not known, like the next."""
    seen_examples: int | None
    """Those that were trained on. They have the next two figures."""
    seen_loss: float | None
    seen_scores: dict[str, float]
    memorization: float | None = None
    """The share of generated tokens that are copied from the training data."""
    base_memorization: float | None = None
    speaker_loss: dict[str, float] | None = None
    """Of a chat: the loss on each speaker's turns."""

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        if name == "examples":
            yield name, f"{value:,}, {_WHETHER_SEEN[self.held_out]}"
        elif name.endswith("memorization"):
            yield (
                name.replace("_", " "),
                f"{value:.0%} of the generated text is copied from the training data",
            )
        elif name == "seen_examples" and value and self.held_out:
            yield (
                "seen examples",
                f"{value:,} more, which it was trained on; only the seen figures count them",
            )
        elif name == "seen_scores" and self.held_out:
            yield from ((f"seen {self.score_label(key)}", score_text(key, value[key])) for key in value)
        elif name not in ("held_out", "seen_examples") and (self.held_out or not name.startswith("seen_")):
            yield from super()._rows(name, value)


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    output: str
    settings: dict[str, Any]
    """Those that differ between the runs, by recipe key."""
    eval_loss: float | None
    scores: dict[str, float]
    score_intervals: dict[str, list[float]]
    steps: int
    train_seconds: float
    """In steps, without loading and evaluating."""
    size_bytes: int
    """Of the weights."""


@dataclass(frozen=True, kw_only=True)
class CompareResult(Result):
    runs: list[ComparedRun]
    best: str | None
    """The `output` of the best run. None if they cannot be ranked."""
    ranked_by: str | None
    """eval_loss, or the name of a score."""
    verdict: str
    """Why that one is best, or why none is."""

    def by_run(self) -> Table:
        """A column for each run, below its name."""
        runs = self.runs
        rows = {key: [_in_words(run.settings[key]) for run in runs] for key in runs[0].settings}
        rows["held-out loss"] = ["" if run.eval_loss is None else f"{run.eval_loss:.4f}" for run in runs]
        for name in dict.fromkeys(name for run in runs for name in run.scores):
            rows[name.replace("_", " ")] = [
                with_interval(name, run.scores, run.score_intervals, "") if name in run.scores else ""
                for run in runs
            ]
        return [
            ("", *short_names([run.output for run in runs])),
            *((label, *cells) for label, cells in rows.items()),
            ("steps", *(f"{run.steps:,}" for run in runs)),
            ("time", *(duration(run.train_seconds) for run in runs)),
            ("size", *(size(run.size_bytes) for run in runs)),
        ]

    def table(self) -> Table:
        return [*self.by_run(), ("verdict", self.verdict)]

    def to_text(self) -> str:
        return f"{aligned(self.by_run())}\n\n{self.verdict}\n"


@dataclass(frozen=True, kw_only=True)
class GenerateResult(Streamed):
    texts: list[str]
    """The continuations, without their prompts."""


@dataclass(frozen=True, kw_only=True)
class PredictResult(Result):
    output: str | None
    row_count: int
    marked: dict[str, int]
    """The rows that have no prediction, or a cut one, by what `prediction_problem` says."""
    scored_rows: int
    """Those that have an answer of their own."""
    accuracy: float | None
    """The share of them whose prediction is that answer."""
    records: InitVar[Iterable[dict[str, Any]]] = ()

    def __post_init__(self, records: Iterable[dict[str, Any]]) -> None:
        vars(self)["_records"] = records

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The table with its predictions. If it went to a file, it takes no memory until it is asked for."""
        return list(vars(self).pop("_records"))

    def table(self) -> Table:
        rows: Table = [("rows", f"{self.row_count:,}")]
        rows += [("marked", f"{count:,}: {problem}") for problem, count in self.marked.items()]
        if self.accuracy is not None:
            rows.append(("accuracy", f"{self.accuracy:.1%} of the {self.scored_rows:,} that have an answer"))
        return [*rows, ("output", self.output)] if self.output else rows

    def to_json(self) -> str:
        whole = json.dumps(asdict(self) | ({} if self.output else {"rows": self.rows}), default=str)
        return _without_nan(whole)


@dataclass(frozen=True, kw_only=True)
class ChatMessage:
    speaker: str
    text: str


@dataclass(frozen=True, kw_only=True)
class ChatResult(Streamed):
    messages: list[ChatMessage]
    """The conversation as it stood at the end, without what was undone or reset."""


@dataclass(frozen=True, kw_only=True)
class ServeResult(Result):
    requests: int
    """How many reached a model."""


@dataclass(frozen=True, kw_only=True)
class ShareResult(Result):
    output: str
    findings: list[str]
    """What the copy gives away, by kind and place. Empty unless allow_findings let it pass."""
    probed: int | None
    """The private values that the model was asked for. None if none of its training data is at hand."""
    names: list[str]
    """The added tokens, which anyone with the copy can read."""
    url: str | None


@dataclass(frozen=True, kw_only=True)
class MergeResult(Result):
    output: str
    max_logit_difference: float
    """Between the reloaded model and the adapter on the float base."""
    quantized_divergence: float | None
    """If training used a quantized base: the KL divergence from that model, in nats a token."""
    rounding_divergence: float | None = None
    """If the weights were written in less than fp32: the KL divergence from the adapter, likewise."""


@dataclass(frozen=True, kw_only=True)
class MixResult(Result):
    output: str
    rank: int
    relative_error: float
    """What a chosen rank loses, as a share of the Frobenius norm of all the layers' updates. 0 is exact."""


@dataclass(frozen=True, kw_only=True)
class DoctorResult(Result):
    system: str
    versions: list[str]
    cpu: str
    instructions: list[str]
    gpus: list[str]
    """All that are there, whether or not torch can use them."""
    device: str
    """What `auto` takes. The next four are of that device."""
    precision: str
    free_memory_mb: int
    fast_paths: list[str]
    """The main ones. A model gets those that suit it and pass the gate."""
    int8: str
    """What multiplies under model.quantize: int8."""
    problems: list[str]
    """Each with the command that mends it, if one does."""


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Any higher would overflow.


def measures_in(event: dict[str, Any]) -> dict[str, float]:
    """Those of an evaluation in metrics.jsonl that only some objectives have."""
    own = (key for key in event if key.startswith("eval_") and key not in ("eval_loss", "eval_perplexity"))
    return {key.removeprefix("eval_"): event[key] for key in own}


def score_text(name: str, value: float) -> str:
    if name in _SHARES:
        return f"{value:.1%}".replace(".0%", "%")
    return f"{value:.{1 if abs(value) > 1 else 3}f}"


def interval_text(name: str, interval: Sequence[float] | None) -> str:
    return " to ".join(score_text(name, end) for end in interval or ())


def with_interval(
    name: str,
    scores: Mapping[str, float],
    intervals: Mapping[str, list[float]],
    label: str = "95% interval: ",
) -> str:
    doubt = f" ({label}{interval_text(name, intervals[name])})" if name in intervals else ""
    return score_text(name, scores[name]) + doubt


def short_names(outputs: Sequence[str]) -> list[str]:
    """Without the folders that all are in."""
    paths = [Path(output).absolute().parts for output in outputs]
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 (part by part)
    return ["/".join(parts[shared:]) for parts in paths]


def _without_nan(text: str) -> str:
    """JSON has no NaN, and strict parsers refuse the word."""
    return json.dumps(json.loads(text, parse_constant=lambda _: None)) + "\n"


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        value = [f"{key}: {_in_words(item)}" for key, item in value.items()]
    if isinstance(value, list):
        return ", ".join(map(_in_words, value)) or "none"
    return "not set" if value is None else str(value)
