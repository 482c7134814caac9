"""What a name says: whose a folder is, whether it is on the Hub, and where it sorts."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from lorakit.errors import UserError

MANIFEST, LOCK, RUN_MARKER = "lorakit.json", ".lorakit-lock", ".lorakit-run"
OUTPUT_MARKS = (MANIFEST, LOCK, RUN_MARKER)
"""A folder with any of these is lorakit's. The lock alone will not do, as Windows deletes it on release."""
INCOMING = ".lorakit-incoming"
"""A whole model, while its files are being moved into the folder that holds this."""
RUN, NEW_RUN = "run", "run.new"
"""Where a run keeps its checkpoints, and where the run that will replace it does until it is finished."""
METRICS, RESULTS, REPORT, ANSWERS = "metrics.jsonl", "results.json", "report.html", "answers.jsonl"
RECORD, KEPT, TENSORBOARD, SUSPECTS = "record.json", "kept", "tensorboard", "suspects.csv"
"""In a run's folder."""
CACHE_GB = 5

CARD, GGUF, GGUF_LORA = "README.md", "model.gguf", "adapter.gguf"
RESERVED = (
    MANIFEST,
    CARD,
    "Modelfile",
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "generation_config.json",
    GGUF,
    GGUF_LORA,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
"""The names that libraries look for in a model's folder, which can so hold only one model."""
VOCABULARIES = ("*.model", "vocab.json", "vocab.txt", "merges.txt")
ANSWER_FILES = {"labels": "labels.json", "json": "schema.json"}
"""What the answers are held to, for other programs."""
ALLOWED = (*RESERVED, *ANSWER_FILES.values(), *VOCABULARIES, "*.py")
"""All that lorakit ever publishes. The last few come with some base models."""

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(
    r"\.(txt|text|md|csv|tsv|jsonl?|ndjson|parquet|xlsx|pdf|docx|html|log|gz|zip)$", re.IGNORECASE
)


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def without_output(paths: Iterable[Path], root: Path) -> list[Path]:
    """For data in a folder that is an output too: the paths below it, without those that lorakit wrote."""
    runs = [root / run for run in (RUN, NEW_RUN) if (root / run / RUN_MARKER).exists()]
    if not (runs or (root / MANIFEST).exists()):
        return list(paths)
    ours = {*(root / name for name in matching(root, (*RESERVED, *ANSWER_FILES.values()))), *runs}
    return [path for path in paths if ours.isdisjoint((path, *path.parents))]


def cache_folder() -> Path:
    chosen = os.environ.get("LORAKIT_CACHE") or platformdirs.user_cache_dir("lorakit", appauthor=False)
    return Path(chosen).expanduser().absolute()


def cache_limit() -> float:
    """In bytes: of the tokens, and again of the packed weights."""
    text = os.environ.get("LORAKIT_CACHE_GB") or CACHE_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"LORAKIT_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as {CACHE_GB}.")


def looks_like_hub_id(name: str) -> bool:
    """A recipe makes every local path absolute, so for its values this is decisive."""
    return bool(_HUB_ID.fullmatch(name)) and not _DATA_FILE.search(name)


def are_rows(data: object) -> bool:
    """Whether a Python program gave the data itself: not a path, nor a list that is mostly paths."""
    if data is None or isinstance(data, str | os.PathLike):
        return False
    if not (isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)):
        return True
    names = [item for item in data if not isinstance(item, str) or _looks_like_data_name(item)]
    # A name that is not found here is sent to the Hub, so "km/h" among other words is no name.
    local = [name for name in names if not looks_like_hub_id(os.fspath(name)) or os.path.exists(name)]  # noqa: PTH110
    return len(names) < len(data) and 2 * len(local) < len(data)


def _looks_like_data_name(text: str) -> bool:
    """Whether this is more likely a file, folder, glob or Hub id than a text to learn."""
    is_shaped_so = re.fullmatch(r"(?:[/~\\]|\.\.?/|[A-Z]:[/\\]).*|[\w.-]+/[\w./*-]*|\S*\*\.\w+", text)
    return bool(is_shaped_so or _DATA_FILE.search(text) or os.path.exists(text))  # noqa: PTH110 (it never raises)


def natural_order(name: str) -> tuple[str, str]:
    """Chapter 2 before chapter 10, and the same order on every system."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
