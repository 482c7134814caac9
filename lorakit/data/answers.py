"""How a model should be asked: what kind of answers it was trained to give, and how long they are."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lorakit.data.grammar import check_schema

MAX_LABELS = 10_000
MAX_LABEL_CHARACTERS = 200
MAX_TOKENS = 2**20
MAX_SCHEMA_DEPTH = 130
SAMPLED = {"temperature": 0.8, "top_p": 0.95}


@dataclass(frozen=True)
class AnswerConfig:
    """It is saved with the adapter. The defaults suit a model of which nothing is known."""

    kind: Literal["labels", "json", "text"] = "text"
    max_tokens: int = 100
    """How long an answer may be, with room to spare."""
    greedy: bool = False
    """Whether a prompt has a right answer. Else the text is sampled."""
    labels: tuple[str, ...] = ()
    schema: dict[str, Any] | None = field(default=None, hash=False)
    """The JSON Schema that answers meet."""
    calibration: tuple[float, float] | None = None
    """The slope and the intercept that turn an answer's log-odds into those of its being right."""
    is_found: bool = field(default=False, compare=False)
    """Whether this is from the training data. If not, other programs are left to decode in their own way."""

    def __post_init__(self) -> None:
        """It may come from anyone's lorakit.json."""
        if (self.kind == "labels") != bool(self.labels) or (self.kind == "json") != (self.schema is not None):
            raise ValueError(
                "answers need labels if their kind is labels, a schema if it is json, else neither"
            )
        if len(self.labels) > MAX_LABELS or not all(map(may_be_label, self.labels)):
            raise ValueError(f"at most {MAX_LABELS:,} labels, of 1 to {MAX_LABEL_CHARACTERS} characters")
        if not 0 < self.max_tokens <= MAX_TOKENS or not all(map(math.isfinite, self.calibration or ())):
            raise ValueError("the answers' max_tokens or calibration is out of range")
        level: list[Any] = [self.schema]
        for _ in range(MAX_SCHEMA_DEPTH):
            lists = ([*part.values()] if isinstance(part, dict) else part for part in level)
            level = [item for items in lists if isinstance(items, list) for item in items]
        if level:
            raise ValueError("the schema is nested too deeply")

    def __str__(self) -> str:
        if self.kind == "labels":
            return f"one of {len(self.labels):,} labels" if len(self.labels) > 1 else "always the one label"
        what = "JSON that meets a schema" if self.kind == "json" else "free text"
        return f"{what}, up to {self.max_tokens:,} tokens, {'greedy' if self.greedy else 'sampled'}"

    @property
    def sampling(self) -> dict[str, Any]:
        return SAMPLED | {"temperature": 0} if self.greedy else SAMPLED

    @property
    def for_transformers(self) -> dict[str, Any]:
        """The arguments of its GenerationConfig, whose own top_k is 50."""
        sampling = {} if self.greedy else SAMPLED | {"top_k": 0}
        return {"max_new_tokens": self.max_tokens, "do_sample": not self.greedy, **sampling}

    @property
    def exported(self) -> Any:
        """The labels, or the schema without our annotations. None for free text."""
        return [*self.labels] or _without_annotations(self.schema)

    def as_text(self) -> "AnswerConfig":
        """Held to nothing. The calibration was of answers that were."""
        room = max(self.max_tokens, AnswerConfig.max_tokens)
        return replace(self, kind="text", max_tokens=room, labels=(), schema=None, calibration=None)

    def confidence(self, logprob: float) -> float:
        """The chance that an answer of this log-probability is right."""
        if not self.calibration or logprob == -math.inf:
            return math.exp(logprob)
        slope, intercept = self.calibration
        return (1 + math.tanh((slope * log_odds(logprob) + intercept) / 2)) / 2


def may_be_label(text: str) -> bool:
    return len(text) <= MAX_LABEL_CHARACTERS and bool(text.strip())


def combined(parts: Sequence[AnswerConfig]) -> AnswerConfig:
    """For weights that learned all of these. Whatever one allows is allowed, without a calibration."""
    longest, greedy = max(part.max_tokens for part in parts), all(part.greedy for part in parts)
    both = AnswerConfig("text", longest, greedy, is_found=all(part.is_found for part in parts))
    kinds = {part.kind for part in parts}
    labels = tuple(sorted({label for part in parts for label in part.labels}))
    if kinds == {"labels"} and len(labels) <= MAX_LABELS:
        return replace(both, kind="labels", labels=labels)
    if kinds == {"json"}:
        return replace(both, kind="json", schema=_any_of([part.schema or {} for part in parts]))
    return both.as_text()


def _without_annotations(part: Any, parent: str = "") -> Any:
    if isinstance(part, list):
        return [_without_annotations(item, parent) for item in part]
    if not isinstance(part, dict) or parent in ("const", "enum"):
        return part
    if parent in ("properties", "$defs", "definitions"):  # These keys are the user's names.
        return {name: _without_annotations(schema) for name, schema in part.items()}
    return {key: _without_annotations(value, key) for key, value in part.items() if not key.startswith("x-")}


def _any_of(schemas: Sequence[dict[str, Any]]) -> dict[str, Any]:
    options, spelling = dict[str, Any](), dict[str, list[Any]]()
    for schema in map(dict, schemas):
        check_schema(schema)
        for name, seen in schema.pop("x-spelling", {}).items():
            spelling[name] = sorted({*spelling.get(name, ()), *seen})
        options |= {
            json.dumps(option): option for option in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])
        }
    first, *others = options.values()
    if others:  # A reference is a path from the root, so in a choice it would lead elsewhere.
        has_references = any('"$ref"' in text for text in options)
        first = {"type": ["array", "object"]} if has_references else {"anyOf": [first, *others]}
    return first | {"x-spelling": spelling}


def log_odds(logprob: float) -> float:
    """fp32 cannot tell a probability within a millionth of 1 from certainty."""
    return logprob - math.log(max(-math.expm1(logprob), 1e-6))
