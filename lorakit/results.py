"""What the commands return, and how that reads in the terminal, in a notebook and as JSON."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from lorakit.console import aligned, duration, harmless, size

Table = list[tuple[str, ...]]

_SHOWN_ROWS, _SHOWN_KEYS = 100, 15
_CELL = '<td style="text-align: left; vertical-align: top; white-space: pre-wrap">{}</td>'
_SENTENCES = ("findings", "messages", "notices", "problems", "texts")
"""Lists that get a row for every item."""
_SHARES = ("exact_match", "json_match", "valid_json", "preference_accuracy", "chosen_likelier")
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


class Coverage(TypedDict):
    """If only the answers are used whose confidence reaches the threshold."""

    accuracy: float
    threshold: float | None
    """None if the scored answers are too few, or too often wrong, to show that accuracy."""
    share: float


class Tally(NamedTuple):
    """Of one label, or of one key of JSON."""

    expected: int = 0
    given: int = 0
    right: int = 0

    @property
    def f1(self) -> float:
        return 2 * self.right / max(1, self.expected + self.given)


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
    base_prompts: int | None = None
    """Those that the base answered. If they are a sample, `sample_scores` has the model's scores on them."""
    sample_scores: dict[str, float] = field(default_factory=dict)
    majority_share: float | None = None
    """If the answers are labels: the accuracy of always giving the commonest."""
    invalid_answers: int | None = None
    """Those that are none of the labels, or not JSON that meets the schema."""
    cut_answers: int | None = None
    coverage: list[Coverage] = field(default_factory=list)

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
                before = with_interval(name, self.base_scores, self.base_score_intervals)
                if name in self.sample_scores:
                    before += _on_sample(self.base_prompts, score_text(name, self.sample_scores[name]))
                rows.append((f"base {label}", before))
            if name in self.score_settings:
                rows.append((f"{label} settings", self.score_settings[name]))
        if self.majority_share is not None:
            rows.append(("commonest label", f"{self.majority_share:.0%} of the prompts"))
        faults = {"invalid answers": self.invalid_answers, "cut answers": self.cut_answers}
        rows += [(label, f"{count:,}") for label, count in faults.items() if count is not None]
        return rows + [(f"at {level['accuracy']:.0%} right", coverage_text(level)) for level in self.coverage]

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        if name not in vars(Scores()):  # The scores come last, each with all that belongs to it.
            yield from super()._rows(name, value)


class Answer(TypedDict):
    """A line of a predictions file."""

    prompt: str
    prediction: str
    references: list[str]
    confidence: NotRequired[float]
    """Beam search gives none."""
    cut: NotRequired[bool]
    base_prediction: NotRequired[str]
    score: NotRequired[float]
    """Of this prediction alone, by the first metric."""
    seen: NotRequired[bool]
    """Whether the model was trained on this prompt."""


class Suspect(TypedDict):
    """A row whose label may be wrong."""

    prompt: str
    label: str
    likelier_label: str
    probability: float
    """An estimate, that the label is wrong."""
    split: str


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
    suspects: int | None = None
    """For labels: how many rows are probably mislabelled."""
    baseline_accuracy: float | None = None
    """For labels: that of TF-IDF with a linear classifier, on the scored prompts."""
    baseline_rows: int | None = None
    """Those that it learned from: a sample, if the data is large."""

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        if name == "baseline_accuracy":
            yield "TF-IDF accuracy", f"{score_text('exact_match', value)}, from {self.baseline_rows:,} rows"
        elif name != "baseline_rows":
            yield from super()._rows(name, value)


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
    base_examples: int | None = None
    """Those that it is of. If they are a sample, `sample_perplexity` is the model's on them."""
    sample_perplexity: float | None = None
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
    calibration_error: float | None = None
    """The mean gap between the answers' confidence and their accuracy, from 0 to 1."""
    f1_by_key: dict[str, float] = field(default_factory=dict)
    """Of field_f1, the lowest first."""

    def table(self) -> Table:
        rows = super().table()
        if self.calibration_error is not None:
            rows.append(("calibration error", f"{100 * self.calibration_error:.1f} points"))
        keys = [(f"f1 of {key}", f"{value:.3f}") for key, value in self.f1_by_key.items()]
        if len(keys) > _SHOWN_KEYS + 1:
            keys[_SHOWN_KEYS:] = [("", f"and {len(keys) - _SHOWN_KEYS:,} better keys, which --json lists")]
        return rows + keys

    def _rows(self, name: str, value: Any) -> Iterator[tuple[str, str]]:
        if name in ("base_examples", "sample_perplexity", "calibration_error", "f1_by_key"):
            return
        if name == "base_perplexity" and self.sample_perplexity:
            own = _in_words(self.sample_perplexity)
            yield "base perplexity", _in_words(value) + _on_sample(self.base_examples, own)
        elif name == "examples":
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
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that differ between the runs, by recipe key."""
    eval_loss: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    score_intervals: dict[str, list[float]] = field(default_factory=dict)
    steps: int | None = None
    """None for a model that is not the output of a run, like the next two."""
    train_seconds: float | None = None
    """In steps, without loading and evaluating."""
    size_bytes: int | None = None
    """Of the weights."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """A label or a key on which a run answers otherwise than the first."""

    output: str
    name: str
    f1_before: float
    f1_after: float
    gained: int
    """The prompts on which it has become right."""
    lost: int
    is_clear: bool
    """Whether that is more than chance, given how many labels or keys there are."""


@dataclass(frozen=True, kw_only=True)
class CompareResult(Result):
    runs: list[ComparedRun]
    best: str | None
    """The `output` of the best run. None if they cannot be ranked."""
    ranked_by: str | None
    """eval_loss, or the name of a score."""
    verdict: str
    """Why that one is best, or why none is."""
    changes: list[Change] = field(default_factory=list)
    """With `data`: from the greatest loss to the greatest gain."""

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
        rows["steps"] = [f"{run.steps:,}" if run.steps else "" for run in runs]
        rows["time"] = [duration(run.train_seconds) if run.train_seconds else "" for run in runs]
        rows["size"] = [size(run.size_bytes) if run.size_bytes else "" for run in runs]
        filled = [(label, *cells) for label, cells in rows.items() if any(cells)]
        return [("", *short_names([run.output for run in runs])), *filled]

    def by_change(self) -> Table:
        """For each run after the first: what got worse and what got better, the largest changes first."""
        outputs, rows = [run.output for run in self.runs], Table()
        for output, name in zip(outputs, short_names(outputs), strict=True):
            own = [change for change in self.changes if change.output == output]
            for word, changes in [
                ("worse", [change for change in own if change.lost >= change.gained]),
                ("better", [change for change in own[::-1] if change.lost < change.gained]),
            ]:
                rows += [(f"{word} in {name}", "F1", "gained", "lost", "")] if changes else []
                for change in changes[:_SHOWN_KEYS]:
                    f1, counts = (
                        f"{change.f1_before:.2f} → {change.f1_after:.2f}",
                        (change.gained, change.lost),
                    )
                    doubt = "clear" if change.is_clear else "may be chance"
                    rows.append((f"  {change.name}", f1, *map(_in_words, counts), doubt))
                if changes[_SHOWN_KEYS:]:
                    rows.append((f"  and {len(changes) - _SHOWN_KEYS:,} more", "", "", "", ""))
        return rows

    def table(self) -> Table:
        return [*self.by_run(), *self.by_change(), ("verdict", self.verdict)]

    def to_text(self) -> str:
        tables = map(aligned, filter(None, [self.by_run(), self.by_change()]))
        return "\n\n".join([*tables, self.verdict]) + "\n"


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
    base: str | None = None
    """For gguf-lora: the model whose GGUF file it goes on."""
    make_base: str | None = None
    """The command that writes that file, where the Modelfile looks for it."""
    serve: str | None = None
    """The command that runs the two in llama.cpp."""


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


def coverage_text(level: Coverage) -> str:
    if level["threshold"] is None:
        return "no threshold that these answers can vouch for"
    return f"{int(100 * level['share'])}% of the rows, with a confidence of {level['threshold']:g} or more"


def _on_sample(count: int | None, own: str) -> str:
    return f" on a sample of {count}, where the model has {own}"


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
