"""What a name says: whose a folder is, whether it is on the Hub, and where it sorts."""

import os
import re
from pathlib import Path

import platformdirs

MANIFEST, LOCK, RUN_MARKER = "lorakit.json", ".lorakit-lock", ".lorakit-run"
OUTPUT_MARKS = (MANIFEST, LOCK, RUN_MARKER)
"""A folder with any of these is lorakit's. The lock alone will not do, as Windows deletes it on release."""
METRICS, RESULTS, REPORT, ANSWERS = "metrics.jsonl", "results.json", "report.html", "answers.jsonl"
"""In a run's folder."""

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(
    r"\.(txt|text|md|csv|tsv|jsonl?|ndjson|parquet|xlsx|pdf|docx|html|log|gz|zip)$", re.IGNORECASE
)


def cache_folder() -> Path:
    chosen = os.environ.get("LORAKIT_CACHE") or platformdirs.user_cache_dir("lorakit", appauthor=False)
    return Path(chosen).expanduser().absolute()


def looks_like_hub_id(name: str) -> bool:
    """A recipe makes every local path absolute, so for its values this is decisive."""
    return bool(_HUB_ID.fullmatch(name)) and not _DATA_FILE.search(name)


def looks_like_data_name(text: str) -> bool:
    """Whether this is more likely a file, folder, glob or Hub id than a text to learn."""
    is_shaped_so = re.fullmatch(r"(?:[/~\\]|\.\.?/|[A-Z]:[/\\]).*|[\w.-]+/[\w./*-]*|\S*\*\.\w+", text)
    return bool(is_shaped_so or _DATA_FILE.search(text) or os.path.exists(text))  # noqa: PTH110 (it never raises)


def natural_order(name: str) -> tuple[str, str]:
    """Chapter 2 before chapter 10, and the same order on every system."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
