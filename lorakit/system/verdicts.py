"""What is found out once about this machine, and kept in the cache."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from lorakit.system.file_names import cache_folder

T = TypeVar("T")


def remembered(name: str, judge: Callable[[], Any], read: Callable[[Any], T]) -> T:
    """`judge` gives JSON's types, which `read` takes. What cannot be read or written is only judged again."""
    file = cache_folder() / "verdicts" / f"{name}.json"
    with suppress(OSError, TypeError, ValueError):
        return read(json.loads(file.read_bytes()))
    verdict = judge()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(verdict), encoding="utf-8")
    return read(verdict)
