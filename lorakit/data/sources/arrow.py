"""Typed tables: Parquet files, data set folders and Hub data sets.

Their rows come out as they would from the JSON Lines file that they were made of.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.console import no_bars
from lorakit.data.records import LosslessStats, Origin, Row, Stats
from lorakit.data.sources.files import is_saved_dataset, parsing
from lorakit.errors import UserError
from lorakit.recipe import DataSection
from lorakit.system.text_file import TextFile, open_bytes, refuse_bomb

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_ROWS = 32


class ClassLabel(int):
    """Is written as its name. A template may test it as either: `label == 1` or `label == "positive"`."""

    name: str
    __hash__ = int.__hash__

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return other in (self.name, int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other


def read_parquet(file: TextFile, data: DataSection, stats: Stats) -> Iterator[Row]:
    import pyarrow.parquet as pq

    with open_bytes(file.path) as binary, parsing(file.path, "Parquet file"):
        table = pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)  # Or it reads whole row groups.
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        refuse_bomb(file.path, binary.seek(0, 2), sum(group.total_byte_size for group in groups))
        saved = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = saved.get("info", {}).get("features")
        yield from _rows(table.iter_batches(BATCH_ROWS), features, str(file.path), stats)


def read_dataset(dataset: "Dataset", name: str, stats: Stats) -> Iterator[Row]:
    return _rows(dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features.to_dict(), name, stats)


def dataset_splits(name: str, config: str | None) -> list[str]:
    import datasets

    with suppress(Exception), no_bars():  # Loading it will say what is wrong.
        if Path(name).is_absolute() and is_saved_dataset(Path(name)):
            return list(datasets.load_from_disk(name))
        return datasets.get_dataset_split_names(name, config)
    return []


def load_split(name: str, config: str | None, split: str) -> "Dataset":
    import datasets

    # Kept in memory, as HF_DATASETS_IN_MEMORY_MAX_SIZE asks, it would have no files for the cache's key.
    try:
        with no_bars():
            if not (Path(name).is_absolute() and is_saved_dataset(Path(name))):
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


def _rows(
    batches: Iterable[Any], features: dict[str, Any] | None, source: str, stats: Stats
) -> Iterator[Row]:
    numbers, is_lossless = itertools.count(1), isinstance(stats, LosslessStats)
    for batch in batches:
        columns = [(field.name, field.type, (features or {}).get(field.name)) for field in batch.schema]
        for row, *scalars in zip(batch.to_pylist(), *(batch.columns if is_lossless else ()), strict=True):
            cells = {name: _decoded(row[name], arrow_type, feature) for name, arrow_type, feature in columns}
            stored = [*zip(batch.column_names, scalars, strict=True)] if scalars else None
            yield Row(cells, Origin(source, next(numbers), "row"), stored)


def _decoded(value: Any, arrow_type: Any, feature: Any) -> Any:
    """`feature` is what `datasets` has saved about the value, if anything."""
    feature = {"feature": feature[0]} if isinstance(feature, list) else feature or {}
    if isinstance(value, bytes):
        return b""  # A picture or a sound stays as an empty placeholder.
    if isinstance(value, str) and getattr(arrow_type, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        if not 0 <= value < len(feature["names"]):
            return None  # -1 stands for "no label".
        label = ClassLabel(value)
        label.name = feature["names"][value]
        return label
    if isinstance(value, dict):
        # Arrow gives every object the keys of all the others, with null.
        return {
            field.name: _decoded(value[field.name], field.type, feature.get(field.name))
            for field in getattr(arrow_type, "storage_type", arrow_type)
            if value[field.name] is not None
        }
    if isinstance(value, list) and hasattr(arrow_type, "key_type"):
        return {str(key): _decoded(item, arrow_type.item_type, None) for key, item in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_field"):
        return [_decoded(item, arrow_type.value_type, feature.get("feature")) for item in value]
    return value
