"""From what data.train names to opened sources, each with the reader that suits it."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from lorakit.data.columns import named_columns
from lorakit.data.records import Row
from lorakit.data.sources import arrow_rows
from lorakit.data.sources.delimited import read_delimited, starts_with_header
from lorakit.data.sources.json_rows import looks_like_json, read_json
from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe.keys import DataSection
from lorakit.system.file_names import OUTPUT_MARKS, looks_like_hub_id, natural_order
from lorakit.system.text_file import TextFile

Reader = Callable[[TextFile, DataSection, Tally], Iterator[Row]]

READERS: dict[str, Reader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}
SUFFIXES = (".txt", ".text", ".md", *READERS, ".parquet")
"""The files that are taken from a folder."""


class PlainFile(TextFile):
    """Text without columns."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)


@dataclass(frozen=True)
class Table:
    """Anything with rows. It can be read more than once."""

    name: str
    files: tuple[Path, ...]
    """Where its content lies on disk."""
    rows: Callable[[Tally], Iterator[Row]]

    @cached_property
    def first_row(self) -> Row | None:
        return next(self.rows(Tally()), None)


@dataclass(frozen=True)
class ChatExport:
    """A messenger's file, folder or zip. It is read whole, as its files refer to each other."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def files(self) -> tuple[Path, ...]:
        from lorakit.data.messengers import export_files

        return tuple(export_files(self.path))

    @property
    def members(self) -> list[str]:
        return [file.relative_to(self.path).as_posix() for file in self.files]


Source = PlainFile | Table | ChatExport
Opener = Callable[[Path], PlainFile]


def training_sources(data: DataSection, tally: Tally) -> list[Source]:
    if not data.train:
        raise UserError("data.train is not set. Give a file, folder, glob or Hub data set id.")
    if data.split != "train":
        _require_splits(data.train, "data.split")
    opener = _opener(data, tally)
    holds_chats = data.format == "auto" and _holds_chats(data.train, data, opener)
    data_as_read = replace(data, format="chat") if holds_chats else data
    return _open_all(data.train, data.split, data_as_read, tally, opener)


def held_out_sources(data: DataSection, tally: Tally) -> list[Source]:
    """What data.eval or data.eval_split names, which may be nothing."""
    if data.eval:
        return _open_all(data.eval, data.eval_split or "test", data, tally, _opener(data, tally))
    if not (data.train and data.eval_split):
        return []
    _require_splits(data.train, "data.eval_split")
    return _open_all(data.train, data.eval_split, data, tally, _opener(data, tally))


def _opener(data: DataSection, tally: Tally) -> Opener:
    """The same object for the same path, so that all who sniff a file share one reading of its start."""
    return cache(lambda path: PlainFile(path, data.encoding, tally.remark))


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _require_splits(names: str | list[str], key: str) -> None:
    """A data set that was saved without splits would give all its rows for any that is asked for."""
    for name in _listed(names):
        if not looks_like_hub_id(name) and arrow_rows.has_no_splits(Path(name)):
            raise UserError(
                f"{name}: this data set has no splits. Remove {key}, or save it as a DatasetDict."
            )


def _holds_chats(names: str | list[str], data: DataSection, opener: Opener) -> bool:
    """Judged by the first path, like every format."""
    if data.speaker_column or named_columns(data):
        return bool(data.speaker_column)
    local = [Path(name) for name in _listed(names) if not looks_like_hub_id(name)]
    paths = [path for each in local for path in ([each] if each.exists() else _expand(each, Tally()))]
    exports = (path for path in paths if _is_export(opener(path)))
    if (export := next(exports, None)) and export != paths[0]:
        raise UserError(
            f"{export} is a chat export and {paths[0].name} is not, so it would be learned "
            "unscrubbed. Name only the exports, or set data.format."
        )
    return export is not None


def _is_export(file: TextFile) -> bool:
    from lorakit.data.messengers import recognise_export, recognise_file

    if _suffix(file.path) == ".zip":  # No other format comes as a zip.
        return True
    if file.path.is_dir() or file.start.startswith(b"PK\x03\x04"):
        return bool(recognise_export(file.path, encoding=file.given_encoding))
    return bool(recognise_file(file))


def _open_all(
    names: str | list[str], split: str, data: DataSection, tally: Tally, opener: Opener
) -> list[Source]:
    sources: list[Source] = []
    paths: list[Path] = []
    wants_splits = bool(data.config or (data.eval_split and not data.eval) or data.split != "train")
    for name in _listed(names):
        path = Path(name)
        is_saved_dataset = path.is_dir() and (wants_splits or arrow_rows.is_dataset_folder(path))
        if is_saved_dataset or looks_like_hub_id(name):
            sources.append(_open_dataset(name, split, data))
        elif data.eval_split and not data.eval:
            raise UserError(f"{name}: only a data set has splits. Use data.eval, not data.eval_split.")
        else:
            paths += [path] if data.format == "chat" and path.is_dir() else _expand(path, tally)
    unique = dict.fromkeys(paths)
    tally.counted["Files that were named twice and read once"] += len(paths) - len(unique)
    return [*sources, *(_open_file(opener(path), data, tally) for path in unique)]


def _open_dataset(name: str, split: str, data: DataSection) -> Table:
    dataset = arrow_rows.load_split(name, data.config, split)
    files = tuple(Path(each["filename"]) for each in dataset.cache_files)
    label = f"{name} ({split})"
    return Table(label, files, lambda _: arrow_rows.read_dataset(dataset, label, data))


def _expand(path: Path, tally: Tally) -> list[Path]:
    if path.is_dir():
        return _data_files(path, tally)
    if path.exists():
        return [path]
    # The folders that exist are taken literally, as their names may hold brackets.
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    found = [root / name for name in names]
    outputs = _outputs(found, root, tally)
    matches = _in_order(match for match in found if outputs.isdisjoint(match.parents))
    if files := [match for match in matches if match.is_file()]:
        entered = {parent for match in found if match.is_file() for parent in match.parents}
        if folders := [match for match in matches if match.is_dir() and match not in entered]:
            tally.remark(f"{path.name}: a glob takes no folder, such as {folders[0].name}. ** looks inside.")
            tally.dropped["folders that a glob matched"] += len(folders)
        return files
    neighbours = [each.name for each in root.glob("*")] if root == path.parent else []
    problem = "no file matches" if re.search(r"[*?]", str(path)) else "no such file or folder"
    raise UserError(f"{path}: {problem}.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def _data_files(folder: Path, tally: Tally) -> list[Path]:
    found = sorted(folder.rglob("*"))
    outputs = _outputs(found, folder, tally)
    shown = [
        path
        for path in found
        if outputs.isdisjoint(path.parents)
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]
    entered = {path.parent for path in found}
    if links := [path for path in shown if path.is_symlink() and not (path.is_file() or path in entered)]:
        tally.remark(f"{folder.name}: links such as {links[0].name} are not followed. List them as sources.")
        tally.dropped["links to folders or to nothing"] += len(links)
    visible = [path for path in shown if path.is_file()]
    files = [path for path in visible if _suffix(path) in SUFFIXES and path.stem.lower() != "readme"]
    if not files:
        raise UserError(
            f"{folder}: holds no {', '.join(SUFFIXES)} file. For others, use a glob such as *.py."
        )
    if skipped := sorted(set(visible) - set(files)):
        tally.remark(f"{folder.name}: files such as {skipped[0].name} are not taken from a folder.")
        tally.dropped["files of other kinds"] += len(skipped)
    return _in_order(files)


def _outputs(paths: Iterable[Path], root: Path, tally: Tally) -> set[Path]:
    """The folders below `root` that lorakit wrote: `lorakit fit .` must not learn them when run again."""
    folders = {folder for path in paths for folder in path.parents} - {root, *root.parents}
    outputs = {folder for folder in folders if any((folder / mark).exists() for mark in OUTPUT_MARKS)}
    if outputs:
        tally.remark(f"Folders that lorakit wrote, such as {min(outputs).name}, are not read as data.")
    return outputs


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(path.as_posix()))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_file(file: PlainFile, data: DataSection, tally: Tally) -> Source:
    path = file.path
    if not path.is_dir() and (_suffix(path) == ".parquet" or file.start.startswith(b"PAR1\x15")):
        return Table(path.name, (path,), lambda _: arrow_rows.read_parquet(path, data))
    if data.format == "chat":
        return ChatExport(path)
    reader = _choose_reader(file, data, tally)
    return Table(path.name, (path,), partial(reader, file, data)) if reader else file


def _choose_reader(file: TextFile, data: DataSection, tally: Tally) -> Reader | None:
    """The content outranks the extension, and the recipe outranks both."""
    path, head = file.path, file.head
    by_suffix = READERS.get(_suffix(path))
    wants_table = bool(
        data.delimiter or data.prompt_column or data.completion_column or data.format == "pairs"
    )
    if data.format == "text" and not (by_suffix or wants_table or data.text_column):
        return None
    if by_suffix is not read_json and not data.delimiter and looks_like_json(head):
        tally.remark(f"{path.name} holds JSON, and was read as that.")
        return read_json
    if by_suffix or wants_table:
        return by_suffix or read_delimited
    if starts_with_header(head, named_columns(data)):
        tally.remark(f"{path.name} starts with a header, so it was read as a table.")
        return read_delimited
    if data.text_column:
        tally.remark(f"{path.name} has no column {data.text_column!r}, so it was read as plain text.")
    return None
