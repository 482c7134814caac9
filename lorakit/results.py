"""What the commands return. With --json, the same fields are printed as one object."""

import itertools
import math
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any, NotRequired, TypedDict

from lorakit.console import duration, harmless, size

_SHOWN_ITEMS = 50
_CELL = 'style="text-align: left; vertical-align: top"'


class Result:
    def _repr_html_(self: Any) -> str:
        # Without these classes, Jupyter would typeset a text with two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{_html(asdict(self), fields=True)}</div>'


@dataclass(frozen=True, kw_only=True)
class Scores(Result):
    """How good the answers to held-out prompts are. Empty if nothing was scored."""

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
class PreviewResult(Result):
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


@dataclass(frozen=True, kw_only=True)
class GenerateResult(Result):
    texts: list[str]
    """The continuations, without their prompts."""


@dataclass(frozen=True, kw_only=True)
class ChatMessage:
    speaker: str
    text: str


@dataclass(frozen=True, kw_only=True)
class ChatResult(Result):
    messages: list[ChatMessage]
    """The conversation as it stood at the end, without what was undone or reset."""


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


def labelled(name: str, value: Any) -> tuple[str, str]:
    label = name.replace("_", " ")
    if name.endswith("_mb"):
        return label.removesuffix(" mb"), size(value * 2**20)
    if name.endswith("_seconds"):
        return label.replace("seconds", "time"), duration(value)
    if name.endswith("memorization"):
        return label, f"{value:.0%} of the generated text is copied from the training data"
    if isinstance(value, int | float):
        return label, f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list):
        return label, ", ".join(value) or "none"
    return label, str(value)


def _html(value: Any, *, fields: bool = False) -> str:
    """The keys are a result's `fields`, or else the user's words, such as speakers' names."""
    if not isinstance(value, dict | list):
        text = escape(harmless(labelled("", value)[1]))
        return f'<pre style="margin: 0; white-space: pre-wrap; background: none">{text}</pre>'
    items = value.items() if isinstance(value, dict) else ((str(n), each) for n, each in enumerate(value))
    rows = []
    for name, each in itertools.islice(items, _SHOWN_ITEMS):
        if each is None or each in ([], {}):
            continue
        label, text = labelled(name, each) if fields and isinstance(each, int | float) else (name, each)
        label = escape(harmless(label.replace("_", " ") if fields else label))
        rows.append(f"<tr><th {_CELL}>{label}</th><td {_CELL}>{_html(text)}</td></tr>")
    if len(value) > _SHOWN_ITEMS:
        rows.append(f"<tr><th></th><td {_CELL}>and {len(value) - _SHOWN_ITEMS:,} more</td></tr>")
    return f'<table style="margin: 0">{"".join(rows)}</table>'
