"""From what data.train and data.eval name to sources: text or rows, by each file's kind."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lorakit.data.columns import named_columns, names_pairs
from lorakit.data.records import Stats
from lorakit.data.sources import files
from lorakit.data.sources.kinds import (
    ChatExport,
    Document,
    PlainFile,
    Reader,
    Source,
    Table,
    kind_of,
    read_json,
    suffix_of,
)
from lorakit.data.sources.tables import looks_like_json, read_csv, starts_with_header
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY, DataSection
from lorakit.system.file_names import looks_like_hub_id
from lorakit.system.text_file import TextFile


def chosen_names(data: DataSection, stats: Stats) -> tuple[list[str], list[str]]:
    """What is trained on, and what is held out. In the place of a folder with splits stand their files."""
    if not data.train:
        raise UserError("data.train is not set. Give a file, folder, glob or Hub data set id.")
    held_out = []
    for name in _listed(data.eval or data.train):
        if (found := files.held_out_files(name, data)) is not None:
            held_out += found
        elif data.eval or data.eval_split:
            if not (data.eval or looks_like_hub_id(name) or Path(name).is_dir() or split_names(name, data)):
                raise UserError(f"{name}: only a data set has splits. Use data.eval, not data.eval_split.")
            held_out.append(name)
    train = []
    for name in _listed(data.train):
        # It would give all its rows for any split that is asked for.
        if _asks_for_split(data) and files.has_no_splits(Path(name)):
            key = "data.eval_split" if data.split == "train" else "data.split"
            raise UserError(
                f"{name}: this data set has no splits. Remove {key}, or save it as a DatasetDict."
            )
        train += files.training_files(name, held_out, data, stats)
    return train, held_out


def split_names(name: str, data: DataSection) -> list[str]:
    """Of a data set, a folder or glob with splits, or a JSON file with a key for each."""
    from lorakit.data.sources import arrow, json

    path = Path(name)
    if looks_like_hub_id(name) or (files.is_dataset_folder(path) and not files.has_no_splits(path)):
        return arrow.dataset_splits(name, data.config)
    if path.is_file() and kind_of(file := TextFile(path, data.encoding)).rows is read_json:
        return list(filter(None, json.json_splits(file)))
    return [] if name == IN_MEMORY else list(filter(None, files.folder_splits(name, data, Stats())))


def open_sources(
    names: list[str], data: DataSection, stats: Stats, *, held_out: bool = False, as_exports: bool = False
) -> list[Source]:
    """`as_exports` leaves text files, folders and zips to the messengers' readers."""
    split = data.eval_split or "test" if held_out else data.split
    sources: list[Source] = []
    paths: list[Path] = []
    for name in names:
        path = Path(name)
        if name == IN_MEMORY:
            from lorakit.data.sources.memory import open_rows

            rows = (vars(data)["rows"] or {}).get("eval" if held_out else "train")
            sources.append(open_rows(rows, "the held-out rows" if held_out else "the data in memory"))
        elif looks_like_hub_id(name) or (
            path.is_dir() and (data.config or _asks_for_split(data) or files.is_dataset_folder(path))
        ):
            sources.append(_open_dataset(name, split, data))
        else:
            paths += [path] if as_exports and path.is_dir() else files.expand(path, stats)
    unique = dict.fromkeys(paths)
    stats.counted["Files that were named twice and read once"] += len(paths) - len(unique)
    data = replace(data, split=split)  # A JSON file may have splits as its keys.
    return [*sources, *(open_file(path, data, stats, as_export=as_exports) for path in unique)]


def open_file(path: Path, data: DataSection, stats: Stats, *, as_export: bool = False) -> Source:
    if path.is_dir():
        return ChatExport(path)
    if suffix_of(path) == ".zip" and not as_export:
        members = files.zipped_data(path)
        if len(members) != 1 or not isinstance(table := open_file(members[0], data, stats), Table):
            raise UserError(
                f"{path} holds other data than one table. Unpack it, and name the folder or a file."
            )
        return replace(table, files=(path,))
    file = PlainFile(path, data.encoding, stats.remark)
    kind = kind_of(file)
    if kind.missing:
        raise UserError(f"{path}: {kind.missing}")
    if kind.rows and kind.is_binary:
        return Table(path.name, (path,), partial(kind.rows, file, data))
    if as_export:
        return ChatExport(path)
    if kind.text:
        return Document(path, data.encoding, extract=kind.text)
    reader = _text_reader(file, kind.rows, data, stats)
    return Table(path.name, (path,), partial(reader, file, data)) if reader else file


def _text_reader(file: TextFile, by_suffix: Reader | None, data: DataSection, stats: Stats) -> Reader | None:
    """The content outranks the extension, and the recipe outranks both."""
    head = file.head
    needs_columns = data.delimiter or names_pairs(data) or data.format in ("pairs", "chat")
    if data.format == "text" and not (by_suffix or needs_columns or data.text_column):
        return None
    if by_suffix is not read_json and not data.delimiter and looks_like_json(head):
        stats.remark(f"{file.name} holds JSON, and was read as that.")
        return read_json
    if by_suffix or needs_columns:
        return by_suffix or read_csv
    if starts_with_header(file, named_columns(data)):
        stats.remark(f"{file.name} starts with a header, so it was read as a table.")
        return read_csv
    if data.text_column:
        stats.remark(f"{file.name} has no column {data.text_column!r}, so it was read as plain text.")
    return None


def _open_dataset(name: str, split: str, data: DataSection) -> Table:
    from lorakit.data.sources import arrow

    dataset, label = arrow.load_split(name, data.config, split), f"{name} ({split})"
    on_disk = tuple(Path(file["filename"]) for file in dataset.cache_files)
    return Table(label, on_disk, partial(arrow.read_dataset, dataset, label))


def _asks_for_split(data: DataSection) -> bool:
    return data.split != "train" or bool(data.eval_split and not data.eval)


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
