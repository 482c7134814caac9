"""Files or folders called train, validation and test are kept apart."""

import re
from collections import defaultdict
from pathlib import Path

from lorakit.data.sources.arrow import dataset_splits, has_no_splits, is_dataset_folder
from lorakit.data.sources.files import expand
from lorakit.data.sources.kinds import folder_suffixes
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.rows import IN_MEMORY
from lorakit.system.file_names import looks_like_hub_id

_WORDS = (
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?|dev|eval)|(?P<test>test(?:ing)?))(?:set)?"
)
_HUMP = r"(?-i:(?<=[a-z])(?=[A-Z]))"
_SPLIT = re.compile(rf"(?:(?<![^-._\d])|{_HUMP}){_WORDS}(?:(?![^-._\d])|{_HUMP})", re.IGNORECASE)

Splits = dict[str | None, list[str]]
"""The files of each split. Those of none are under None."""


def training_files(name: str, held_out: list[str], data: DataSection, tally: Tally) -> list[str]:
    """What is trained on of a folder or glob with splits. Any other name stands for itself."""
    if not (splits := _splits(name, data, tally)):
        return [name]
    train = _files(name, splits, data.split, "data.split")
    told = f"{Path(name).name} has splits. The training data is {_shown(train)}."
    if held := [file for files in splits.values() for file in files if file in held_out]:
        told += f" Held out: {_shown(held)}."
    if rest := [file for files in splits.values() for file in files if file not in {*train, *held}]:
        told += f" Left out: {_shown(rest)}. To use any of these, name them in data.train or data.eval."
        tally.dropped["files of other splits"] += len(rest)
    tally.remark(told)
    return train


def split_names(name: str, data: DataSection) -> list[str]:
    """Of a data set, or of a folder or glob with splits. Anything else has none."""
    path = Path(name)
    if looks_like_hub_id(name) or (path.is_dir() and is_dataset_folder(path) and not has_no_splits(path)):
        return dataset_splits(name, data.config)
    return [] if name == IN_MEMORY else list(filter(None, _splits(name, data, Tally())))


def held_out_files(name: str, data: DataSection) -> list[str] | None:
    """The split that is held out of a folder or glob, which may be nothing. None if it has no splits."""
    if not (splits := _splits(name, data, Tally())):
        return None
    if data.eval_split:
        return _files(name, splits, data.eval_split, "data.eval_split")
    if data.eval:
        return splits.get("validation") or splits["test"]
    return splits.get("validation", []) if data.eval_fraction and _split(data.split) == "train" else []


def _splits(name: str, data: DataSection, tally: Tally) -> Splits:
    """Nothing unless the names surely mean splits: among notes, one may be called training-plan.md."""
    path = Path(name)
    if data.config or looks_like_hub_id(name) or path.is_file() or is_dataset_folder(path):
        return {}
    try:
        files = expand(path, folder_suffixes(data), passed_over := Tally())
    except UserError:
        return {}  # It may be a messenger's export. If not, opening it gives this error.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    splits: Splits = defaultdict(list)
    for file in files:
        *folders, file_name = file.relative_to(root).parts
        found = next(filter(None, [*map(_SPLIT.fullmatch, folders), _SPLIT.search(file_name)]), None)
        splits[found.lastgroup if found else None].append(str(file))
    others = splits.get(None, [])
    if "train" not in splits or splits.keys().isdisjoint({"validation", "test"}):
        return {}
    if 2 * len(others) > len(files) or any(Path(file).parent != root for file in others):
        return {}
    tally.add(passed_over)
    return dict(splits)


def _files(name: str, splits: Splits, split: str, key: str) -> list[str]:
    if _split(split) not in splits:
        raise UserError(
            f"{name} has no split {split!r}. Set {key} to one of {', '.join(filter(None, splits))}."
        )
    return splits[_split(split)]


def _split(word: str) -> str | None:
    return found.lastgroup if (found := _SPLIT.fullmatch(word)) else word


def _shown(files: list[str]) -> str:
    names = ", ".join(Path(file).name for file in files[:3])
    return f"{names} and {len(files) - 3:,} more" if len(files) > 3 else names
