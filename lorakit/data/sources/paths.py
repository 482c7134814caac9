"""The files that a folder or a glob stands for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from lorakit.data.sources.kinds import Kind, kinds_by_suffix, suffix_of
from lorakit.data.tally import Tally
from lorakit.errors import UserError, did_you_mean
from lorakit.recipe import DataSection
from lorakit.system.file_names import OUTPUT_MARKS, natural_order
from lorakit.system.ledger import without_output


def expand(path: Path, data: DataSection, tally: Tally) -> list[Path]:
    """From a folder, only files of the known kinds are taken."""
    if path.is_dir():
        return _data_files(path, kinds_by_suffix(data), tally)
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
    neighbours = [each.name for each in root.glob("*")] if root == path.parent else []
    problem = "no file matches" if re.search(r"[*?]", str(path)) else "no such file or folder"
    raise UserError(f"{path}: {problem}.{did_you_mean(path.name, neighbours) or ' Check the path.'}")


def _data_files(folder: Path, kinds: dict[str, Kind], tally: Tally) -> list[Path]:
    found = without_output(sorted(folder.rglob("*")), folder)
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
    files = [path for path in visible if suffix_of(path) in kinds and path.stem.lower() != "readme"]
    if not files:
        raise UserError(f"{folder}: holds no {', '.join(kinds)} file. For others, use a glob such as *.py.")
    if skipped := sorted(set(visible) - set(files)):
        tally.remark(f"{folder.name}: files such as {skipped[0].name} are not taken from a folder.")
        tally.dropped["files of other kinds"] += len(skipped)
    # Where nothing else is left, opening them names the extra.
    readable = [path for path in files if not kinds[suffix_of(path)].missing] or files
    for path in sorted(set(files) - set(readable)):
        tally.remark(f"{path.name} is left out, as {kinds[suffix_of(path)].missing}")
        tally.dropped["files that need an extra"] += 1
    return _in_order(readable)


def _outputs(paths: Iterable[Path], root: Path, tally: Tally) -> set[Path]:
    """The folders below `root` that lorakit wrote: `lorakit fit .` must not learn them when run again."""
    folders = {folder for path in paths for folder in path.parents} - {root, *root.parents}
    outputs = {folder for folder in folders if any((folder / mark).exists() for mark in OUTPUT_MARKS)}
    if outputs:
        tally.remark(f"Folders that lorakit wrote, such as {min(outputs).name}, are not read as data.")
    return outputs


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural_order(path.as_posix()))
