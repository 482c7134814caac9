"""Typed tables: Parquet files, data set folders and Hub data sets."""

import gzip
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.console import no_bars
from lorakit.data.records import Origin, Row
from lorakit.data.tally import Tally
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import MAX_RECORD_CHARACTERS, TextFile, stream_bytes

if TYPE_CHECKING:
    from datasets import Dataset

MAX_ROW_GROUP_BYTES = 2**32
MAX_ROW_BYTES = 4 * MAX_RECORD_CHARACTERS
BATCH_ROWS = 32


def read_parquet(source: TextFile, data: DataSection, tally: Tally) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with (path := source.path).open("rb") as raw:
        try:
            file = pq.ParquetFile(gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw)
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > min(MAX_ROW_GROUP_BYTES, (group.num_rows + 1) * MAX_ROW_BYTES):
                    raise UserError(
                        f"{path}: unpacks beyond the limit of 4 GiB a row group or 40 MB a row. "
                        "Save it with smaller row groups, or split its longest texts."
                    )
            yield from _rows(file.iter_batches(BATCH_ROWS), str(path))
        except (pa.ArrowException, OSError, EOFError, OverflowError) as error:
            raise UserError(
                f"{path}: not a readable Parquet file ({error}). Save or fetch it again."
            ) from None


def is_dataset_folder(folder: Path) -> bool:
    """Whether `datasets` saved the folder, or it is a copy of a data set's Hub repository."""
    card = folder / "README.md"
    head = next(stream_bytes(card), b"") if card.is_file() else b""
    return _is_saved(folder) or bool(re.search(rb"^(configs|dataset_info):", head, re.MULTILINE))


def has_no_splits(folder: Path) -> bool:
    """Whether `datasets` saved a lone Dataset here, and not a DatasetDict."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def load_split(name: str, config: str | None, split: str) -> "Dataset":
    import datasets

    # Kept in memory, as HF_DATASETS_IN_MEMORY_MAX_SIZE asks, it would have no files for the cache's key.
    try:
        with no_bars():
            if not (Path(name).is_absolute() and _is_saved(Path(name))):
                return datasets.load_dataset(name, config, split=split, keep_in_memory=False)
            saved = datasets.load_from_disk(name, keep_in_memory=False)
        if isinstance(saved, datasets.DatasetDict) and split not in saved:
            raise ValueError(f"there is no split {split!r}, only {', '.join(saved)}")
        return saved[split] if isinstance(saved, datasets.DatasetDict) else saved
    except Exception as error:  # The library raises a dozen unrelated types.
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0].rstrip(".")
        no_file = "" if Path(name).exists() else "no such file, and "
        raise UserError(
            f"{name}: {no_file}it did not load as a data set ({cause}). "
            "Check the name, data.config, data.split, data.eval_split and the network."
        ) from error


def read_dataset(dataset: "Dataset", name: str) -> Iterator[Row]:
    return _rows(dataset.with_format("arrow").iter(BATCH_ROWS), name)


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or has_no_splits(folder)


def _rows(batches: Iterable[Any], source: str) -> Iterator[Row]:
    numbers = itertools.count(1)
    for batch in batches:
        # One by one, since a batch of pictures or sounds can be large.
        for index in range(batch.num_rows):
            [cells] = batch.slice(index, 1).to_pylist()
            yield Row(_without_bytes(cells), Origin(source, next(numbers), "row"))


def _without_bytes(value: Any) -> Any:
    """Binary data, such as a picture, stays as an empty placeholder."""
    if isinstance(value, dict):
        return {key: _without_bytes(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_bytes, value))
    return b"" if isinstance(value, bytes) else value
