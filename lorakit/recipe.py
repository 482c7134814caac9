"""Every setting of a run. One declaration gives a key's type, default, range and help."""

import os
from collections.abc import Sized
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

# What a recipe can choose is named here, not imported, so that `--help` needs no torch.
FORMATS = ("lines", "text", "chat", "pairs")

OBJECTIVES = {
    "sft": "lorakit.training.objectives:SFTLoss",
    "dpo": "lorakit.training.dpo:DPOLoss",
}
PREFERENCE_OBJECTIVES = ("dpo",)
"""Their examples have a rejected answer too. `auto` takes the first for data that has such answers."""

METRICS = {
    "exact_match": "lorakit.inference.metrics:exact_match",
    "f1_macro": "lorakit.inference.metrics:f1_macro",
    "bleu": "lorakit.inference.metrics:bleu",
    "bleu_uncased": "lorakit.inference.metrics:bleu_uncased",
    "chrf": "lorakit.inference.metrics:chrf",
    "rouge_l": "lorakit.inference.metrics:rouge_l",
    "valid_json": "lorakit.inference.metrics:valid_json",
    "json_match": "lorakit.inference.metrics:json_match",
    "field_f1": "lorakit.inference.metrics:field_f1",
}

Quantize = Literal["auto", "none", "int8", "nf4"]
Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
if TYPE_CHECKING:
    FormatName = str
    ObjectiveName = str
    MetricName = str
else:
    FormatName, ObjectiveName = Literal["auto", *FORMATS], Literal["auto", *OBJECTIVES]
    MetricName = Literal[*METRICS]

Data = str | os.PathLike[str] | Sized
"""A path, or rows: a list of dicts or strings, a dict of columns, a DataFrame or a datasets.Dataset."""
IN_MEMORY = "<rows in memory>"
"""Stands in the recipe for such rows. They are the data section's argument `rows`."""

COLUMN_KEYS = ("text_column", "prompt_column", "completion_column", "speaker_column")
TEMPLATE_KEYS = ("system", "prompt_template", "completion_template")
ROW_KEYS = ("text_column", "prompt_column", "completion_column", *TEMPLATE_KEYS)


def _number(default: float | None, **bounds: float) -> Any:
    """The bounds are pydantic's: at least `ge`, above `gt` and below `lt`."""
    return field(default=default, metadata=bounds)


def _path(default: str | None, *, or_hub_id: bool = False) -> Any:
    """A path, made absolute from the folder of the recipe that gives it."""
    return field(default=default, metadata={"path": True, "or_hub_id": or_hub_id})


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    """The model to start from."""

    name: str = _path("auto", or_hub_id=True)
    """A Hub id, a model folder, or an adapter folder to train further. auto takes SmolLM2-135M-Instruct for
    answers in JSON or prose, and gpt2 for all else."""
    revision: str | None = None
    """The Hub branch, tag or commit."""
    quantize: Quantize = "auto"
    """Quantize the frozen weights to 8 or 4 bits. auto takes int8 on a CPU, where that is faster and trains
    as fp32 does, unless train.precision is named. The saved adapter is a standard one either way."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class DataSection:
    """The training and validation data."""

    train: str | list[str] | None = _path(None, or_hub_id=True)  # noqa: RUF009 (it returns a field)
    """A file, folder, glob, list of them, or a Hub data set id. Required."""
    eval: str | list[str] | None = _path(None, or_hub_id=True)  # noqa: RUF009
    """Validation data, given like data.train."""
    eval_fraction: float = _number(0.1, ge=0, lt=1)
    """The fraction held out if there is no data.eval. 0 turns validation off."""
    format: FormatName = "auto"
    """text: running text cut into blocks. lines: an example per line or row. pairs: prompts and
    completions, with the loss on the completion. chat: messages with speakers."""
    text_column: str | None = None
    """The column with the text."""
    prompt_column: str | None = None
    """The column with the prompts."""
    completion_column: str | None = None
    """The column with the completions."""
    speaker_column: str | None = None
    """The column with a chat's speakers."""
    system: str | None = None
    """The system prompt of every pair or conversation, as a template over the row. It is saved with the
    adapter. Default: the row's own."""
    prompt_template: str | None = None
    """Makes the prompt from a row, in Jinja: "{{ subject }}: {{ body }}". row["Any name"] works too."""
    completion_template: str | None = None
    """Makes the completion from a row, likewise. A row for which it writes nothing is dropped."""
    unused_columns: list[str] = field(default_factory=list)
    """Columns to leave out although they look like an answer, a verdict or part of the prompt."""
    answers: Literal["auto", "labels", "json", "text"] = "auto"
    """What the model may answer: one of the training data's labels, JSON that meets a schema, or any text. It
    is saved with the adapter, and changing it needs no new training."""
    schema: str | None = _path(None)
    """A JSON Schema file that answers must meet. Default for json: the keys and types seen in training."""
    max_length: int | None = _number(None, ge=2)
    """Most tokens per example; longer ones are split. Default: 256 for text and a messenger's chats,
    1,024 for lines, and the model's context for pairs and conversations."""
    encoding: str | None = None
    """The files' encoding, such as cp1252. Default: detected."""
    delimiter: str | None = None
    """What separates a table's cells: one character, or the word tab. Default: detected."""
    header: Literal["auto"] | bool = "auto"
    """Whether a table starts with its columns' names. Without them, they are called column 1, column 2."""
    sheet: str | None = None
    """The sheet of an Excel workbook. Default: the first with the wanted columns."""
    config: str | None = None
    """A Hub data set's configuration."""
    split: str = "train"
    """The split to train on."""
    eval_split: str | None = None
    """The split to validate on."""

    rows: InitVar[dict[str, Any] | None] = None
    """What a program gave in place of train or eval. It is no key, so it is never saved or shown."""

    def __post_init__(self, rows: dict[str, Any] | None) -> None:
        object.__setattr__(self, "rows", rows)  # `replace` hands it on.


@dataclass(frozen=True, kw_only=True)
class ChatSection:
    """The people in a chat, and what is kept private."""

    rename: list[str] = field(default_factory=list)
    """Entries such as "Old name = New name". People who get the same name are merged."""
    leave_out: list[str] = field(default_factory=list)
    """People whose messages are dropped."""
    learn: list[str] = field(default_factory=list)
    """People whose messages count in the loss; the rest are context. Default: everyone, or the assistant."""
    scrub: bool | None = None
    """Replace phone numbers, e-mail addresses, card numbers and private_words, in names too. Default: yes
    for people's messages in any format, and for other data if private_words is set."""
    private_words: list[str] = field(default_factory=list)
    """Words and phrases of your own to replace, such as a street or a surname."""

    def scrubs(self, *, by_default: bool) -> bool:
        return by_default or bool(self.private_words) if self.scrub is None else self.scrub


@dataclass(frozen=True, kw_only=True)
class TokensSection:
    """Tokens to add to the vocabulary. Only their own embedding rows are trained."""

    add: list[str] = field(default_factory=list)
    """Strings that each become one token. Quote them: ["[PAD]"]."""
    speakers: str | None = _path(None)
    """A CSV file whose first column lists names. Each becomes the token <name>."""


@dataclass(frozen=True, kw_only=True)
class LoraSection:
    """LoRA's hyperparameters."""

    rank: int = _number(8, ge=1, lt=4097)
    """The rank of each layer's update."""
    alpha: float = _number(16, gt=0)
    """The update is scaled by alpha / rank."""
    dropout: float = _number(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: list[str] = field(default_factory=list)
    """The layers to adapt, by the end of their name, such as attn.c_attn. Default: every linear layer of the
    blocks."""
    variant: Literal["lora", "rslora", "dora"] = "lora"
    """rslora scales by alpha / sqrt(rank). dora also learns each output's magnitude."""


@dataclass(frozen=True, kw_only=True)
class ScratchSection:
    """The size of the new GPT-2 under train.method: scratch. Its tokenizer is that of model.name."""

    layers: int = _number(4, ge=1, lt=1025)
    """Transformer blocks."""
    width: int = _number(256, ge=1, lt=65537)
    """The hidden size, a multiple of heads."""
    heads: int = _number(4, ge=1)
    """Attention heads in each block."""
    context: int = _number(1024, ge=2, lt=2**20)
    """The context length, in tokens."""


@dataclass(frozen=True, kw_only=True)
class TrainSection:
    """The optimizer, the schedule, checkpoints and validation."""

    method: Literal["lora", "full", "scratch"] = "lora"
    """lora trains an adapter, full every weight, and scratch a new GPT-2. The last two save a full model."""
    objective: ObjectiveName = "auto"
    """sft is cross-entropy. dpo prefers chosen answers to rejected ones; auto takes it for such rows."""
    epochs: int | None = _number(None, ge=1)
    """Passes over the data. Default: 3, or up to 10 where small data needs them for 100 steps."""
    max_steps: int | None = _number(None, ge=1)
    """Optimizer steps. Replaces epochs."""
    max_minutes: float | None = _number(None, gt=0)
    """The run is shortened to end within this time. Default: 30, unless epochs or max_steps is set."""
    batch_size: int | None = _number(None, ge=1)
    """Examples per optimizer step, over all devices. Default: about 400 tokens for each, and 16 at most."""
    micro_batch_size: int | None = _number(None, ge=1)
    """Examples in one forward pass; gradient accumulation makes up the step. Affects memory and speed, never
    the result. Default: what fits."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Default: only when nothing else fits."""
    optimizer: Literal["auto", "adamw", "muon"] = "auto"
    """muon, for lora only, needs fewer steps. auto takes it under sft, unless lr is named."""
    lr: float | None = _number(None, gt=0)
    """The peak learning rate. Default: 2e-3 for lora, 1e-4 for full and 1e-3 for scratch. With muon, 1e-2,
    and less for over 100 steps or a model larger than gpt2. Under dpo, a quarter: 1.25e-3 with muon."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """The learning rate after the warm-up."""
    warmup: float = _number(0.05, ge=0, lt=1)
    """The fraction of the steps that warm up."""
    weight_decay: float = _number(0.0, ge=0)
    """Each step shrinks the trained weights by this share, times the learning rate."""
    seed: int = _number(0, ge=0, lt=2**32)
    """Seeds the validation split, the shuffling and the adapter's initialization."""
    device: Device = "auto"
    """auto takes cuda, or else the CPU; a Mac takes mps if that is faster."""
    precision: Precision = "auto"
    """auto uses bf16 or fp16 mixed precision where the hardware has it natively. fp32 is exact."""
    save_steps: int | None = _number(None, ge=1)
    """Steps between checkpoints."""
    save_epochs: int | None = _number(1, ge=1)
    """Epochs between checkpoints."""
    save_minutes: float | None = _number(10, gt=0)
    """The most minutes between checkpoints."""
    keep_checkpoints: int = _number(2, ge=1)
    """How many of the newest are kept, beside the best."""
    eval_steps: int | None = _number(None, ge=1)
    """Steps between evaluations. Default: as save_steps and save_epochs, but 25 or more if neither epochs
    nor max_steps is set."""
    keep_best: bool = True
    """The result is the checkpoint with the lowest validation loss, not the last."""
    patience: int | None = _number(None, ge=1)
    """Stop early, after so many evaluations without a lower validation loss."""

    @property
    def examples_per_step(self) -> int:
        assert self.batch_size, "training/defaults.py settles it"
        return self.batch_size

    @property
    def peak_lr(self) -> float:
        of_lora = 5e-3 if self.optimizer == "muon" else 2e-3
        usual = {"lora": of_lora, "full": 1e-4, "scratch": 1e-3}[self.method]
        return self.lr or (usual / 4 if self.objective in PREFERENCE_OBJECTIVES else usual)


@dataclass(frozen=True, kw_only=True)
class DpoSection:
    """Direct preference optimization, under train.objective: dpo."""

    beta: float = _number(0.1, gt=0)
    """How closely the model is held to the one that it starts from. Lower lets it move further."""
    sft_weight: float = _number(0.0, ge=0)
    """Adds this much of the chosen answers' cross-entropy to the loss, which keeps them likely."""


@dataclass(frozen=True, kw_only=True)
class ReportSection:
    """What a run shows. None of it changes the result."""

    metrics: list[MetricName] | None = None
    """Scores for the answers to held-out prompts, before and after training. Default: exact_match for
    labels, json_match and field_f1 for JSON. [] turns that off, and calibration with it."""
    prompts: list[str] = field(default_factory=list)
    """Prompts to sample from at each evaluation. Default: four from the data."""
    sample_tokens: int = _number(40, ge=0)
    """The most tokens in a sample. 0 turns samples off."""
    parameters: bool = False
    """List every parameter before training."""
    to: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    """Experiment trackers, which you install yourself."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A whole run."""

    __pydantic_config__ = {"extra": "forbid", "use_attribute_docstrings": True}  # noqa: RUF012 (for the schema)

    model: ModelSection = field(default_factory=ModelSection)
    data: DataSection = field(default_factory=DataSection)
    chat: ChatSection = field(default_factory=ChatSection)
    tokens: TokensSection = field(default_factory=TokensSection)
    lora: LoraSection = field(default_factory=LoraSection)
    scratch: ScratchSection = field(default_factory=ScratchSection)
    train: TrainSection = field(default_factory=TrainSection)
    dpo: DpoSection = field(default_factory=DpoSection)
    report: ReportSection = field(default_factory=ReportSection)
    output: str = _path("")
    """The folder to write. Default: adapters/<recipe name> under the working directory."""
