"""Keeping other libraries' warnings and progress bars off the screen, for a while."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_LIBRARIES = (
    *("accelerate", "bitsandbytes", "datasets", "gguf", "huggingface_hub", "kernels", "numpy", "pandas"),
    *("peft", "pyarrow", "sacrebleu", "tokenizers", "torch", "tqdm", "transformers"),
)


@contextmanager
def no_warnings() -> Iterator[None]:
    """The user's own code, such as a callback, is still heard. So is a library that was made verbose."""
    make_record = logging.getLogRecordFactory()

    # A logger's level would not do: a library sets that when it is imported, which may be yet to come.
    def muted(name: str, level: int, *parts: Any, **options: Any) -> logging.LogRecord:
        record = make_record(name, level, *parts, **options)
        is_foreign = str(name).partition(".")[0] in _LIBRARIES
        if is_foreign and level == logging.WARNING == logging.getLogger(name).getEffectiveLevel():
            record.levelno = -1  # Below that of every handler.
        return record

    with warnings.catch_warnings():
        # A warning may be raised in the name of the caller, which is lorakit.
        warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|lorakit)(\.|$)")
        logging.setLogRecordFactory(muted)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


@contextmanager
def no_bars() -> Iterator[None]:
    """Around a call that would draw one. Its library has been imported by then, and no other need be."""
    with ExitStack() as undo:
        if transformers := sys.modules.get("transformers.utils.logging"):
            hook = transformers.set_tqdm_hook(
                lambda bar, items, keys: bar(*items, **keys | {"disable": True})
            )
            undo.callback(transformers.set_tqdm_hook, hook)
        for library in filter(None, map(sys.modules.get, ("huggingface_hub.utils", "datasets.utils"))):
            if not library.are_progress_bars_disabled():
                library.disable_progress_bars()
                undo.callback(library.enable_progress_bars)
        yield
