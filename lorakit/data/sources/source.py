"""What an opened source is: plain text, a table, or a messenger's export."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from lorakit.data.records import Row
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.system.text_file import HEAD_CHARACTERS, TextFile


class PlainFile(TextFile):
    """Text without columns."""

    identity = ""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def losses(self) -> Tally:
        """What the file holds besides its text."""
        return Tally()

    def rows(self, tally: Tally) -> Iterator[Row]:
        raise UserError(
            f"{self.path}: this format needs columns, and this is plain text. Use CSV or JSON Lines."
        )


@dataclass(eq=False)
class Document(PlainFile):
    """A file whose text has to be taken out of its markup."""

    extract: Callable[[TextFile, Tally], str] = field(kw_only=True)

    @property
    def head(self) -> str:
        return _extracted(self)[0][:HEAD_CHARACTERS]

    @property
    def losses(self) -> Tally:
        return _extracted(self)[1]

    def text(self) -> Iterator[str]:
        text = _extracted(self)[0]
        return (text[start : start + HEAD_CHARACTERS] for start in range(0, len(text), HEAD_CHARACTERS))

    def lines(self) -> Iterator[str]:
        return io.StringIO(_extracted(self)[0])


@lru_cache(maxsize=1)  # If each kept its own, a folder of documents would be in memory whole.
def _extracted(document: Document) -> tuple[str, Tally]:
    tally = Tally()
    text = document.extract(TextFile(document.path, document.given_encoding, tally.remark), tally)
    return text.strip("\n") + "\n", tally


@dataclass(frozen=True)
class Table:
    """Anything with rows. It can be read more than once."""

    name: str
    files: tuple[Path, ...]
    """Where its content lies on disk."""
    rows: Callable[[Tally], Iterator[Row]]
    identity: str = ""
    """What tells it from other data, beyond its files' content."""

    @cached_property
    def first_row(self) -> Row | None:
        return next(self.rows(Tally()), None)


@dataclass(frozen=True)
class ChatExport:
    """A messenger's file, folder or zip. It is read whole, as its files refer to each other."""

    path: Path
    table: Table | None = None
    """Set where the messages are the rows of a sheet, a data set or the like, and not text files."""

    @property
    def name(self) -> str:
        return self.table.name if self.table else self.path.name

    @cached_property
    def files(self) -> tuple[Path, ...]:
        from lorakit.chats import apps

        return self.table.files if self.table else tuple(apps.files(self.path))

    @property
    def identity(self) -> str:
        """The folders say which files make up a chat."""
        if self.table:
            return self.table.identity
        return "\n".join(file.relative_to(self.path).as_posix() for file in self.files)

    def rows(self, tally: Tally) -> Iterator[Row]:
        raise UserError(f"{self.path}: a chat export cannot be mixed with other data. Train on them in turn.")


Source = PlainFile | Table | ChatExport
