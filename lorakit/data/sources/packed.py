"""What the readers of Excel, Word and PDF files share: a limit, and one message for a file that fails."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakit.errors import UserError

MAX_MARKUP_BYTES = 2**28


def refuse_huge(path: Path) -> None:
    """For Excel and Word files, which are zips."""
    with zipfile.ZipFile(path) as archive:
        sizes = [each.file_size for each in archive.infolist() if "/media/" not in each.filename]
    if sum(sizes) > MAX_MARKUP_BYTES:
        raise UserError(f"{path}: unpacks beyond the limit of 256 MiB. Save it as CSV or plain text.")


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # They are about styles and features that hold no text.
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library raises many unrelated types.
        raise UserError(
            f"{path}: not a readable {what} ({str(error).rstrip('.')}). Save it again, without a password."
        ) from None
