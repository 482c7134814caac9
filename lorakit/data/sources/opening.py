"""From what data.train names to opened sources, each with the reader that suits it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from lorakit.data.columns import CHAT_NAMES, holds_messages, holds_pairs, named_columns, names_pairs
from lorakit.data.records import Stats, plain
from lorakit.data.sources.files import (
    expand,
    folder_splits,
    has_no_splits,
    held_out_files,
    is_dataset_folder,
    training_files,
    unzip,
)
from lorakit.data.sources.kinds import (
    ChatExport,
    Document,
    PlainFile,
    Reader,
    Source,
    Table,
    chats,
    folder_suffixes,
    kind_of,
    read_json,
    suffix_of,
)
from lorakit.data.sources.tables import (
    looks_like_json,
    may_be_chat,
    read_csv,
    speaker_columns,
    starts_with_header,
)
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY, DataSection
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import TextFile

Wanted = Literal["any", "plain", "table", "export"]
"""What a format would have a file be, where neither its name nor the recipe says."""

Opener = Callable[[Path], PlainFile]


def training_sources(data: DataSection, stats: Stats, wants: Wanted = "any") -> list[Source]:
    if not data.train:
        raise UserError("data.train is not set. Give a file, folder, glob or Hub data set id.")
    if data.split != "train":
        _require_splits(data.train, "data.split")
    opener, held_out = _opener(data, stats), _held_out_names(data)
    names = [file for name in _listed(data.train) for file in training_files(name, held_out, data, stats)]
    if data.format == "auto" and _holds_chats(names, data, opener):
        wants = "export"
    elif wants == "export" and Path(names[0]).exists() and _holds_roles(opener(Path(names[0])), data):
        wants = "table"
    return _open_all(names, "train", data, stats, opener, wants)


def held_out_sources(data: DataSection, stats: Stats, wants: Wanted = "any") -> list[Source]:
    """What data.eval or data.eval_split names, or a folder's validation split. It may be nothing."""
    if data.format == "auto" and wants != "export":
        wants = "any"  # A format that was only guessed says nothing about other files.
    return _open_all(_held_out_names(data), "eval", data, stats, _opener(data, stats), wants)


def _held_out_names(data: DataSection) -> list[str]:
    names = []
    for name in _listed(data.eval or data.train or []):
        if (files := held_out_files(name, data)) is not None:
            names += files
        elif data.eval:
            names.append(name)
        elif data.eval_split:
            if not (looks_like_hub_id(name) or Path(name).is_dir() or split_names(name, data)):
                raise UserError(f"{name}: only a data set has splits. Use data.eval, not data.eval_split.")
            _require_splits(name, "data.eval_split")
            names.append(name)
    return names


def split_names(name: str, data: DataSection) -> list[str]:
    """Of a data set, a folder or glob with splits, or a JSON file with a key for each."""
    from lorakit.data.sources import arrow, json

    path = Path(name)
    if looks_like_hub_id(name) or (path.is_dir() and is_dataset_folder(path) and not has_no_splits(path)):
        return arrow.dataset_splits(name, data.config)
    if path.is_file() and kind_of(file := TextFile(path, data.encoding), data).rows is read_json:
        return list(filter(None, json.json_splits(file)))
    return [] if name == IN_MEMORY else list(filter(None, folder_splits(name, data, Stats())))


def app_of(file: TextFile, data: DataSection) -> str | None:
    """The messenger that a file, folder or zip comes from."""
    with suppress(UserError):  # Whoever reads it will say why.
        if not may_be_chat(file, data):
            return None
    recognise = chats("recognise", optional=True)
    return recognise and recognise(file.path, data)


def is_from_a_messenger(source: Source, data: DataSection) -> bool:
    """Although it was opened as text or as a table."""
    if (
        isinstance(source, Table)
        and source.first_row
        and speaker_columns({*map(plain, source.first_row.cells)}, data, False)
    ):
        return True
    files = (TextFile(path, data.encoding) for path in source.files[:1])
    return any(not kind_of(file, data).is_binary and app_of(file, data) for file in files)


def _opener(data: DataSection, stats: Stats) -> Opener:
    """The same object for the same path, so that all who sniff a file share one reading of its start."""
    return cache(lambda path: PlainFile(path, data.encoding, stats.remark))


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _require_splits(names: str | list[str], key: str) -> None:
    """A data set that was saved without splits would give all its rows for any that is asked for."""
    for name in _listed(names):
        if not looks_like_hub_id(name) and has_no_splits(Path(name)):
            raise UserError(
                f"{name}: this data set has no splits. Remove {key}, or save it as a DatasetDict."
            )


def _holds_chats(names: list[str], data: DataSection, opener: Opener) -> bool:
    """Judged by the first path, like every format."""
    if data.speaker_column or named_columns(data):
        return bool(data.speaker_column)
    local = [Path(name) for name in names if name != IN_MEMORY and not looks_like_hub_id(name)]
    paths = [
        path
        for name in local
        for path in ([name] if name.exists() else expand(name, folder_suffixes(data), Stats()))
    ]
    exports = (path for path in paths if _is_export(opener(path), data))
    if (export := next(exports, None)) and export != paths[0]:
        raise UserError(
            f"{export} is a chat export and {paths[0].name} is not, so they cannot be read "
            "alike. Name only the exports, or set data.format."
        )
    return export is not None


def _is_export(file: PlainFile, data: DataSection) -> bool:
    return bool(suffix_of(file.path) == ".zip" or app_of(file, data)) and not _holds_roles(file, data)


def _holds_roles(file: PlainFile, data: DataSection) -> bool:
    """A training set with roles looks like an export, but is read as a table."""
    if data.speaker_column or data.text_column or app_of(file, data) not in (None, "table"):
        return False
    if suffix_of(file.path) == ".zip":
        return bool(_zipped_training_set(file.path, data, Stats()))
    try:
        first = expand(file.path, folder_suffixes(data), Stats())[0]
        source = _open_file(PlainFile(first, data.encoding), data, Stats(), "any")
        return isinstance(source, Table) and _is_training_set(source, data)
    except UserError:
        return False  # Whoever reads it will say why.


def _zipped_training_set(path: Path, data: DataSection, stats: Stats) -> Table | None:
    """Read as the loose file is. Any other zip is taken for a messenger's export."""
    files = [PlainFile(member, data.encoding, stats.remark) for member in unzip(path, stats.remark)]
    files = [
        file
        for file in files
        if suffix_of(file.path) in folder_suffixes(data) and file.path.stem.lower() != "readme"
    ]
    for file in files:
        with suppress(UserError):
            table = _open_file(file, data, stats, "any") if kind_of(file, data).rows else None
            if isinstance(table, Table) and _is_training_set(table, replace(data, format="chat")):
                break
    else:
        return None
    if len(files) > 1:
        raise UserError(f"{path} holds {file.name} and other data. Unpack it, and name the folder or a file.")
    return replace(table, files=(path,))


def _is_training_set(table: Table, data: DataSection) -> bool:
    row = table.first_row
    return bool(row and (holds_messages(row, data) or (data.format == "chat" and holds_pairs(row, data))))


def _open_all(
    names: list[str], key: str, data: DataSection, stats: Stats, opener: Opener, wants: Wanted
) -> list[Source]:
    split = data.split if key == "train" else data.eval_split or "test"
    sources: list[Source] = []
    paths: list[Path] = []
    wants_splits = bool(data.config or (data.eval_split and not data.eval) or data.split != "train")
    for name in names:
        path = Path(name)
        is_saved_dataset = path.is_dir() and (wants_splits or is_dataset_folder(path))
        if name == IN_MEMORY:
            from lorakit.data.sources import memory

            rows = (vars(data)["rows"] or {}).get(key)
            table = memory.open_rows(rows, "the data in memory" if key == "train" else "the held-out rows")
            sources.append(_chat_or_table(table, data, wants))
        elif is_saved_dataset or looks_like_hub_id(name):
            sources.append(_chat_or_table(_open_dataset(name, split, data), data, wants))
        else:
            paths += (
                [path] if wants == "export" and path.is_dir() else expand(path, folder_suffixes(data), stats)
            )
    unique = dict.fromkeys(paths)
    stats.counted["Files that were named twice and read once"] += len(paths) - len(unique)
    data = replace(data, split=split)  # A JSON file may have splits as its keys.
    return [*sources, *(_open_file(opener(path), data, stats, wants) for path in unique)]


def _chat_or_table(table: Table, data: DataSection, wants: Wanted) -> Source:
    """A table that is no text file shows only by its first row that it has speakers."""
    may_guess = data.format == "auto" and not named_columns(data)
    if not ((wants == "export" or may_guess) and table.first_row) or _is_training_set(table, data):
        return table
    names = set(map(plain, table.first_row.cells))
    has_speakers = names.isdisjoint(CHAT_NAMES) and (wants == "export" or speaker_columns(names, data, False))
    return ChatExport(Path(table.name), table) if has_speakers else table


def _open_dataset(name: str, split: str, data: DataSection) -> Table:
    from lorakit.data.sources import arrow

    dataset = arrow.load_split(name, data.config, split)
    files = tuple(Path(file["filename"]) for file in dataset.cache_files)
    label = f"{name} ({split})"
    return Table(label, files, lambda _: arrow.read_dataset(dataset, label))


def _open_file(file: PlainFile, data: DataSection, stats: Stats, wants: Wanted) -> Source:
    path = file.path
    if path.is_dir():
        return ChatExport(path)
    if wants != "export" and suffix_of(path) == ".zip" and (table := _zipped_training_set(path, data, stats)):
        return table
    kind = kind_of(file, data)
    if kind.missing:
        raise UserError(f"{path}: {kind.missing}")
    if kind.rows and kind.is_binary:
        return _chat_or_table(Table(path.name, (path,), partial(kind.rows, file, data)), data, wants)
    if wants == "export":
        return ChatExport(path)
    if kind.text:
        return Document(path, data.encoding, extract=kind.text)
    reader = _text_reader(file, kind.rows, data, stats, wants)
    return Table(path.name, (path,), partial(reader, file, data)) if reader else file


def _text_reader(
    file: TextFile, by_suffix: Reader | None, data: DataSection, stats: Stats, wants: Wanted
) -> Reader | None:
    """The content outranks the extension, and the recipe outranks both."""
    path, head = file.path, file.head
    wants_table = bool(data.delimiter or names_pairs(data) or wants == "table")
    if wants == "plain" and not (by_suffix or wants_table or data.text_column):
        return None
    if by_suffix is not read_json and not data.delimiter and looks_like_json(head):
        stats.remark(f"{path.name} holds JSON, and was read as that.")
        return read_json
    if by_suffix or wants_table:
        return by_suffix or read_csv
    if starts_with_header(file, named_columns(data)):
        stats.remark(f"{path.name} starts with a header, so it was read as a table.")
        return read_csv
    if data.text_column:
        stats.remark(f"{path.name} has no column {data.text_column!r}, so it was read as plain text.")
    return None
