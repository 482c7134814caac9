"""The files that a folder, a glob or a zip stands for, and what the readers of packed files share."""

import glob
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO, cast

from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.system.file_names import OUTPUT_MARKS, natural_order, without_output
from lorakit.system.text_file import MAX_WHOLE_BYTES, Notify, refuse_bomb

_HIDDEN = re.compile(r"(^|/)(\.[^./]|~\$|__MACOSX/)")


def expand(path: Path, suffixes: Mapping[str, str | None], tally: Tally) -> list[Path]:
    """From a folder, only files with `suffixes` are taken. Each maps to its missing extra, if any."""
    if path.is_dir():
        return _data_files(path, suffixes, tally)
    if path.exists():
        return [path]
    # The folders that exist are taken literally, as their names may hold brackets.
    root = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    found = without_output((root / name for name in names), root)
    outputs = _outputs(found, root, tally)
    matches = _in_order(match for match in found if outputs.isdisjoint(match.parents))
    if files := [match for match in matches if match.is_file()]:
        entered = {parent for match in found if match.is_file() for parent in match.parents}
        if folders := [match for match in matches if match.is_dir() and match not in entered]:
            tally.remark(f"{path.name}: a glob takes no folder, such as {folders[0].name}. ** looks inside.")
            tally.dropped["folders that a glob matched"] += len(folders)
        return files
    neighbours = [neighbour.name for neighbour in root.glob("*")] if root == path.parent else []
    problem = "no file matches" if re.search(r"[*?]", str(path)) else "no such file or folder"
    raise UserError(f"{path}: {problem}.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def visible_files(folder: Path) -> list[Path]:
    """Of any kind and at any depth, without lorakit's own output."""
    paths = without_output(folder.rglob("*"), folder)
    return _in_order(path for path in paths if not _is_hidden(path, folder) and path.is_file())


def suffix_of(path: PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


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
    unpacked = in_memory = 0

    def walk(archive: zipfile.ZipFile, is_inner: bool) -> None:
        nonlocal unpacked, in_memory
        for name in sorted(set(archive.namelist()), key=natural_order):
            member, info = zipfile.Path(archive, name), archive.getinfo(name)
            if info.is_dir() or _HIDDEN.search(name):
                continue
            # For these two methods zipfile never yields more than the size that a member declares.
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                problem = (
                    "has a password" if info.flag_bits & 1 else "is packed with another method than deflate"
                )
                raise UserError(f"{path}: the zip {problem}. Unpack it yourself, and name the folder.")
            refuse_bomb(path, path.stat().st_size, unpacked := unpacked + info.file_size)
            if not name.lower().endswith(".zip"):
                members.append(cast(Path, member))
            # An inner zip may be a mere attachment, so one that cannot be opened does not stop the reading.
            elif is_inner or in_memory + info.file_size > MAX_WHOLE_BYTES:
                notify(f"{member} was not opened: too deep or too large. If it holds data, unpack it.")
            elif zipfile.is_zipfile(content := io.BytesIO(member.read_bytes())):
                in_memory += info.file_size
                inner = zipfile.ZipFile(content)
                inner.filename = str(member)
                walk(inner, is_inner=True)
            else:
                notify(f"{member} was not opened: it is damaged.")

    with parsing(path, "zip"):
        walk(zipfile.ZipFile(path), is_inner=False)
    return members


def refuse_huge_zip(path: Path, binary: BinaryIO) -> None:
    """For Excel and Word files, whose markup is held in memory."""
    with zipfile.ZipFile(binary) as archive:
        sizes = [info.file_size for info in archive.infolist() if "/media/" not in info.filename]
    if sum(sizes) > MAX_WHOLE_BYTES:
        raise UserError(f"{path}: unpacks beyond the limit of 256 MiB. Save it as CSV or plain text.")


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """One message for whatever a library raises on a damaged file."""
    try:
        # The warnings are about styles and features that hold no text.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library raises many unrelated types.
        raise UserError(
            f"{path}: not a readable {what} ({str(error).rstrip('.')}). "
            "Save or fetch it again, without a password."
        ) from None


def _data_files(folder: Path, suffixes: Mapping[str, str | None], tally: Tally) -> list[Path]:
    found = without_output(sorted(folder.rglob("*")), folder)
    outputs = _outputs(found, folder, tally)
    shown = [path for path in found if outputs.isdisjoint(path.parents) and not _is_hidden(path, folder)]
    entered = {path.parent for path in found}
    if links := [path for path in shown if path.is_symlink() and not (path.is_file() or path in entered)]:
        tally.remark(f"{folder.name}: links such as {links[0].name} are not followed. List them as sources.")
        tally.dropped["links to folders or to nothing"] += len(links)
    visible = [path for path in shown if path.is_file()]
    files = [path for path in visible if suffix_of(path) in suffixes and path.stem.lower() != "readme"]
    if not files:
        raise UserError(
            f"{folder}: holds no {', '.join(suffixes)} file. For others, use a glob such as *.py."
        )
    if skipped := sorted(set(visible) - set(files)):
        tally.remark(f"{folder.name}: files such as {skipped[0].name} are not taken from a folder.")
        tally.dropped["files of other kinds"] += len(skipped)
    # Where nothing else is left, opening them names the extra.
    readable = [path for path in files if not suffixes[suffix_of(path)]] or files
    for path in sorted(set(files) - set(readable)):
        tally.remark(f"{path.name} is left out, as {suffixes[suffix_of(path)]}")
        tally.dropped["files that need an extra"] += 1
    return _in_order(readable)


def _outputs(paths: Iterable[Path], root: Path, tally: Tally) -> set[Path]:
    """The folders below `root` that lorakit wrote: `lorakit fit .` must not learn them when run again."""
    folders = {folder for path in paths for folder in path.parents} - {root, *root.parents}
    outputs = {folder for folder in folders if any((folder / mark).exists() for mark in OUTPUT_MARKS)}
    if outputs:
        tally.remark(f"Folders that lorakit wrote, such as {min(outputs).name}, are not read as data.")
    return outputs


def _is_hidden(path: Path, folder: Path) -> bool:
    return bool(_HIDDEN.search(path.relative_to(folder).as_posix()))


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(path.as_posix()))
