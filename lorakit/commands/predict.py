"""lorakit predict: a table, with the model's answer beside each row."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from lorakit.commands import command
from lorakit.commands.load import Asking, Model, asked_as, opened, weights
from lorakit.console import counted, shows_results
from lorakit.errors import RunError, UserError
from lorakit.recipe import IN_MEMORY, Data, Device, Quantize
from lorakit.results import PredictResult
from lorakit.system.allocator import rare_collections


@command
@rare_collections()
def predict(
    model: Model,
    rows: Data | Iterable[Any],
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: Literal["auto"] | bool = "auto",
    sheet: str | None = None,
    split: str | None = None,
    max_new_tokens: int | None = None,
    answers: Asking = "auto",
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> PredictResult:
    """Answer each row of a table, and write the table with the predictions and their confidence.

    Args:
        model: An adapter's folder, a model's folder or a Hub id. In Python, also what `load` returns.
        rows: Tables, text files with a prompt on each line, folders, globs or a data set. In Python, also a
            list of strings, or rows in memory.
        output: The file to write: .csv, .tsv, .xlsx, .jsonl or .parquet. Default: NAME-predictions in this
            folder; with --json or in Python, none.
        overwrite: Replace the output if it exists.
        prompt_column: The column with the prompts. Default: as in training.
        completion_column: The column with the right answers, if the rows have them. Default: as in training.
        encoding: The files' encoding. Default: detected.
        delimiter: What separates a table's cells. Default: detected.
        header: Whether a table starts with its columns' names.
        sheet: The sheet of an Excel workbook. Default: the first with the wanted columns.
        split: The split of a data set. Default: test, or else validation.
        max_new_tokens: The most tokens in an answer. Default: more than its longest trained answer, or 100.
        answers: auto holds the model to the labels or the JSON of its training. text lets it write freely.
        quantize: none is exact. auto is int8 on a CPU and 16 bits on a GPU, where that is faster and close.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the model run its own code, or load from a pickle.
    """
    from lorakit.data.writers import as_python, work_folder, write_table
    from lorakit.inference.predict import JOURNAL, Journal, Predictor, Questions, locate

    data = locate(
        rows,
        prompt_column=prompt_column,
        completion_column=completion_column,
        encoding=encoding,
        delimiter=delimiter,
        header=header,
        sheet=sheet,
        split=split,
    )
    inputs = [Path(name) for name in data.train or () if name != IN_MEMORY]
    path = (
        Path(output).expanduser()
        if output
        else _default_output(inputs)
        if inputs and shows_results()
        else None
    )
    if path:
        _check_output(path, inputs, overwrite)
    stamps = _stamps([*inputs, *filter(None, [path])])

    from lorakit.inference.generate import Answerer, generation_config
    from lorakit.system import disk

    saved = opened(model, trust_remote_code)
    kind = asked_as(saved, answers)
    template = saved.template_for_rows
    if template.config.has_answers and not saved.answers.is_found:
        kind = replace(kind, greedy=True)
    config = generation_config(kind, max_new_tokens=max_new_tokens, seed=0)
    predictor = Predictor(Questions(data, template, saved.manifest), kind, path)
    answerer = Answerer(weights(model, saved, device, quantize), template, kind)
    keys = predictor.layout.keys()

    def record(cells: dict[Any, Any]) -> dict[str, Any]:
        return {keys[column]: as_python(cell) for column, cell in cells.items()}

    def answered(journal: Journal) -> Iterator[dict[Any, Any]]:
        changed = RunError("The rows or the output changed meanwhile. Run the same command again.")
        for cells in predictor.rows(answerer, config, journal):
            if not cells.keys() <= keys.keys():
                raise changed
            if not shows_results():
                records.append(record(cells))
            yield cells
        if _stamps(stamps) != stamps:
            raise changed

    records: Any = _Records() if path and inputs else []
    if not path:
        records = [*map(record, predictor.rows(answerer, config, Journal(None, "")))]
    else:
        settings = version("lorakit"), saved.source.identity, template.config, kind, config, quantize, device
        with disk.explaining_full_disk(path.parent), work_folder(path) as folder:
            journal = Journal(folder / JOURNAL, settings)
            try:
                write_table(path, predictor.layout, answered(journal), folder)
            except KeyboardInterrupt:
                kept = counted(journal.row_count, "row")
                raise KeyboardInterrupt(
                    f"Stopped after {kept}. The same command goes on from there."
                ) from None
            (folder / JOURNAL).unlink(missing_ok=True)
    scored = predictor.verdicts.total()
    return PredictResult(
        output=str(path) if path else None,
        row_count=predictor.layout.row_count,
        marked=dict(predictor.marked),
        scored_rows=scored,
        accuracy=predictor.verdicts[True] / scored if scored else None,
        records=records,
    )


class _Records:
    """A list in a file that has no name, so that not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the list)
        weakref.finalize(self, self._file.close)

    def append(self, record: dict[str, Any]) -> None:
        pickle.dump(record, self._file)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        end = self._file.tell()
        self._file.seek(0)
        while self._file.tell() < end:
            yield pickle.load(self._file)


def _default_output(inputs: list[Path]) -> Path:
    from lorakit.data.writers import WRITERS

    first = Path(inputs[0].name.removesuffix(".gz"))
    suffix = {".json": ".jsonl", ".ndjson": ".jsonl", ".xlsm": ".xlsx"}.get(
        first.suffix.lower(), first.suffix
    )
    name = "predictions" if inputs[1:] else f"{first.stem}-predictions"
    return Path(name + (suffix if suffix.lower() in WRITERS else ".csv"))


def _check_output(path: Path, inputs: list[Path], overwrite: bool) -> None:
    from lorakit.data.writers import WRITERS, check_writable

    if path.suffix.lower() not in WRITERS:
        raise UserError(f"{path}: the output's name must end in one of {', '.join(WRITERS)}.")
    check_writable(path)
    if path.exists() and any(file.exists() and file.samefile(path) for file in inputs):
        raise UserError(f"{path} is also the input, which is never written to. Choose another output.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists already. Pass --overwrite to replace it, or name another --output.")


def _stamps(paths: Iterable[Path]) -> dict[Path, object]:
    return {path: path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}
