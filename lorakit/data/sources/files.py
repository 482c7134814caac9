"""The files that a folder, a glob or a zip stands for, and the splits that their names make."""

import glob
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from lorakit.data.records import Stats
from lorakit.data.sources.kinds import kinds_by_suffix, suffix_of
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import DataSection
from lorakit.system.file_names import OUTPUT_MARKS, looks_like_hub_id, natural_order, without_output
from lorakit.system.text_file import Notify, open_bytes, refuse_bomb

_HIDDEN = re.compile(r"(^|/)(\.[^./]|~\$|__MACOSX/)")


def expand(path: Path, stats: Stats) -> list[Path]:
    """From a folder, only files of the known kinds are taken."""
    if path.is_dir():
        return _data_files(path, stats)
    if path.exists():
        return [path]
    # The folders that exist are taken literally, as their names may hold brackets.
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    found = without_output((root / name for name in names), root)
    outputs = _outputs(found, root, stats)
    matches = _in_order(match for match in found if outputs.isdisjoint(match.parents))
    if files := [match for match in matches if match.is_file()]:
        entered = {parent for match in found if match.is_file() for parent in match.parents}
        if folders := [match for match in matches if match.is_dir() and match not in entered]:
            stats.remark(f"{path.name}: a glob takes no folder, such as {folders[0].name}. ** looks inside.")
            stats.dropped["folders that a glob matched"] += len(folders)
        return files
    neighbours = [neighbour.name for neighbour in root.glob("*")] if root == path.parent else []
    problem = "no file matches" if re.search(r"[*?]", str(path)) else "no such file or folder"
    raise UserError(f"{path}: {problem}.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def visible_files(folder: Path) -> list[Path]:
    """Of any kind and at any depth, without lorakit's own output."""
    paths = without_output(folder.rglob("*"), folder)
    return _in_order(path for path in paths if not _is_hidden(path, folder) and path.is_file())


def is_dataset_folder(folder: Path) -> bool:
    """Whether `datasets` saved the folder, or it is a copy of a data set's Hub repository."""
    if not (folder / "README.md").is_file():
        return is_saved_dataset(folder)
    with open_bytes(folder / "README.md") as card:
        return is_saved_dataset(folder) or bool(re.search(rb"(?m)^(configs|dataset_info):", card.read(2**20)))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or has_no_splits(folder)


def has_no_splits(folder: Path) -> bool:
    """Whether `datasets` saved a lone Dataset here, and not a DatasetDict."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def is_zip(path: Path) -> bool:
    """By content. Excel and Word files are zips too."""
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    except OSError:
        return False  # Reading it gives the error.


def unzip(path: Path, notify: Notify = lambda notice: None) -> list[Path]:
    """The visible members of a zip, and of the zips in it. They are read in place."""
    members: list[Path] = []
    unpacked = 0

    def walk(archive: zipfile.ZipFile, is_inner: bool) -> None:
        nonlocal unpacked
        for name in sorted(set(archive.namelist()), key=natural_order):
            member, info = zipfile.Path(archive, name), archive.getinfo(name)
            if info.is_dir() or _HIDDEN.search(name):
                continue
            # For these two methods zipfile never yields more than the size that a member declares.
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError(
                    f"{path}: the zip has a password, or is packed with another method than deflate. "
                    "Unpack it yourself, and name the folder."
                )
            refuse_bomb(path, path.stat().st_size, unpacked := unpacked + info.file_size)
            if not name.lower().endswith(".zip"):
                members.append(cast(Path, member))
            elif not is_inner and zipfile.is_zipfile(content := io.BytesIO(member.read_bytes())):
                inner = zipfile.ZipFile(content)
                inner.filename = str(member)
                walk(inner, is_inner=True)
            else:  # It may be a mere attachment, so the reading goes on.
                notify(f"{member} was not opened: too deep, or damaged. If it holds data, unpack it.")

    with parsing(path, "zip"):
        walk(zipfile.ZipFile(path), is_inner=False)
    return members


def zipped_data(path: Path) -> list[Path]:
    return list(filter(_is_data, unzip(path)))


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """One message for whatever a library raises on a damaged file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library raises many unrelated types.
        raise UserError(
            f"{path}: not a readable {what} ({str(error).rstrip('.')}). "
            "Save or fetch it again, without a password."
        ) from None


def _data_files(folder: Path, stats: Stats) -> list[Path]:
    found = without_output(sorted(folder.rglob("*")), folder)
    outputs = _outputs(found, folder, stats)
    shown = [path for path in found if outputs.isdisjoint(path.parents) and not _is_hidden(path, folder)]
    entered = {path.parent for path in found}
    if links := [path for path in shown if path.is_symlink() and not (path.is_file() or path in entered)]:
        stats.remark(f"{folder.name}: links such as {links[0].name} are not followed. List them as sources.")
        stats.dropped["links to folders or to nothing"] += len(links)
    visible = [path for path in shown if path.is_file()]
    kinds = kinds_by_suffix()
    if not (files := list(filter(_is_data, visible))):
        raise UserError(f"{folder}: holds no {', '.join(kinds)} file. For others, use a glob such as *.py.")
    if skipped := sorted(set(visible) - set(files)):
        stats.remark(f"{folder.name}: files such as {skipped[0].name} are not taken from a folder.")
        stats.dropped["files of other kinds"] += len(skipped)
    # Where nothing else is left, opening them names the extra.
    missing = {suffix: kinds[suffix].missing for suffix in set(map(suffix_of, files))}
    readable = [path for path in files if not missing[suffix_of(path)]] or files
    for path in sorted(set(files) - set(readable)):
        stats.remark(f"{path.name} is left out, as {missing[suffix_of(path)]}")
        stats.dropped["files that need an extra"] += 1
    return _in_order(readable)


def _outputs(paths: Iterable[Path], root: Path, stats: Stats) -> set[Path]:
    """The folders below `root` that lorakit wrote: `lorakit fit .` must not learn them when run again."""
    folders = {folder for path in paths for folder in path.parents} - {root, *root.parents}
    outputs = {folder for folder in folders if any((folder / mark).exists() for mark in OUTPUT_MARKS)}
    if outputs:
        stats.remark(f"Folders that lorakit wrote, such as {min(outputs).name}, are not read as data.")
    return outputs


def _is_data(path: Path) -> bool:
    return suffix_of(path) in kinds_by_suffix() and path.stem.lower() != "readme"


def _is_hidden(path: Path, folder: Path) -> bool:
    return bool(_HIDDEN.search(path.relative_to(folder).as_posix()))


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(path.as_posix()))


# Files or folders called train, validation and test are kept apart.

_WORDS = (
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?|dev|eval)|(?P<test>test(?:ing)?))(?:set)?"
)
_HUMP = r"(?-i:(?<=[a-z])(?=[A-Z]))"
_SPLIT = re.compile(rf"(?:(?<![^-._\d])|{_HUMP}){_WORDS}(?:(?![^-._\d])|{_HUMP})", re.IGNORECASE)

Splits = dict[str | None, list[Any]]
"""The files or records of each split. Files of none are under None."""


def training_files(name: str, held_out: list[str], data: DataSection, stats: Stats) -> list[str]:
    """What is trained on of a folder or glob with splits. Any other name stands for itself."""
    if not (splits := folder_splits(name, data, stats)):
        return [name]
    train = chosen_split(name, splits, data.split, "data.split")
    others = [file for files in splits.values() if files is not train for file in files]
    told = f"{Path(name).name} has splits. The training data is {_shown(train)}."
    if held := [file for file in others if file in held_out]:
        told += f" Held out: {_shown(held)}."
    if rest := [file for file in others if file not in held_out]:
        told += f" Left out: {_shown(rest)}. To use any of these, name them in data.train or data.eval."
        stats.dropped["files of other splits"] += len(rest)
    stats.remark(told)
    return train


def held_out_files(name: str, data: DataSection) -> list[str] | None:
    """The split that is held out of a folder or glob, which may be nothing. None if it has no splits."""
    if not (splits := folder_splits(name, data, Stats())):
        return None
    if data.eval_split:
        return chosen_split(name, splits, data.eval_split, "data.eval_split")
    if data.eval:
        return splits.get("validation") or splits["test"]
    return splits.get("validation", []) if data.eval_fraction and split_of(data.split) == "train" else []


def folder_splits(name: str, data: DataSection, stats: Stats) -> Splits:
    """Nothing unless the names surely mean splits: among notes, one may be called training-plan.md."""
    path = Path(name)
    if data.config or looks_like_hub_id(name) or path.is_file() or is_dataset_folder(path):
        return {}
    try:
        files = expand(path, passed_over := Stats())
    except UserError:
        return {}  # It may be a messenger's export. If not, opening it gives this error.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    splits: Splits = {}
    for file in files:
        *folders, file_name = file.relative_to(root).parts
        found = next(filter(None, [*map(_SPLIT.fullmatch, folders), _SPLIT.search(file_name)]), None)
        splits.setdefault(found.lastgroup if found else None, []).append(str(file))
    others = splits.get(None, [])
    if not are_splits(splits) or 2 * len(others) > len(files) or any(Path(f).parent != root for f in others):
        return {}
    stats.add(passed_over)
    return splits


def are_splits(splits: Splits) -> bool:
    return "train" in splits and ("validation" in splits or "test" in splits)


def chosen_split(name: str, splits: Splits, split: str, key: str) -> list[Any]:
    if split_of(split) not in splits:
        known = ", ".join(filter(None, splits))
        raise UserError(f"{name} has no split {split!r}. Set {key} to one of {known}.")
    return splits[split_of(split)]


def split_of(word: str) -> str | None:
    """The usual name: dev and val are validation."""
    return found.lastgroup if (found := _SPLIT.fullmatch(word)) else word


def _shown(files: list[str]) -> str:
    names = ", ".join(Path(file).name for file in files[:3])
    return f"{names} and {len(files) - 3:,} more" if len(files) > 3 else names
