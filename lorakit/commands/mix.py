"""lorakit mix: several adapters as one."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorakit.commands import command
from lorakit.commands.load import check_weight
from lorakit.errors import UserError
from lorakit.results import MixResult

logger = logging.getLogger(__name__)


@command
def mix(
    adapters: Sequence[str | os.PathLike[str]] | Mapping[Any, float],
    *,
    output: str | os.PathLike[str],
    rank: int | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> MixResult:
    """Combine adapters of one base model into one adapter: their weighted sum.

    Args:
        adapters: Folders or Hub ids with their weights, as in A:0.7 B:0.3 (in Python, also a dict). Without
            a weight, an adapter counts as 1.
        output: The folder to write.
        rank: Approximate the sum at this rank. Default: exact, at the sum of the ranks.
        overwrite: Replace an earlier mix in that folder, once the new one is whole.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    weighted = _weighted(adapters)
    if rank is not None and rank < 1:
        raise UserError(f"rank must be at least 1, not {rank}.")

    from lorakit.adapter.open import open_named
    from lorakit.adapter.write import exporting
    from lorakit.export.mix import Part, check_mixable, write_mix

    for name, weight in weighted:
        check_weight(weight, f"The weight of {name}")
    parts = [Part(open_named(name, trust_remote_code), weight) for name, weight in weighted]
    check_mixable(parts)
    for name in (name for name, weight in weighted if not weight):
        logger.info(f"{name} has the weight 0, so it is left out, with its tokens.")
    folder = Path(output).expanduser().resolve()
    with exporting(folder, "mix", [adapter.source for adapter, _ in parts], overwrite) as staging:
        rank, error = write_mix([part for part in parts if part.weight], rank, staging)
    return MixResult(output=str(folder), rank=rank, relative_error=error)


def _weighted(adapters: Sequence[str | os.PathLike[str]] | Mapping[Any, float]) -> list[tuple[str, float]]:
    if isinstance(adapters, Mapping):
        weighted = [(os.fspath(name), float(weight)) for name, weight in adapters.items()]
    else:
        weighted = [_split(os.fspath(entry)) for entry in adapters]
    if not any(weight for _, weight in weighted):
        raise UserError("There is nothing to mix. Give adapters a weight other than 0, as in A:0.7 B:0.3.")
    return weighted


def _split(entry: str) -> tuple[str, float]:
    """A colon may also belong to the path, as in C:\\adapters\\a."""
    name, colon, weight = entry.rpartition(":")
    if not colon or weight.startswith(("/", "\\")) or Path(entry).expanduser().is_dir():
        return entry, 1.0
    try:
        return name, float(weight)
    except ValueError:
        raise UserError(f"{entry}: {weight!r} is not a weight. Write it as in {name}:0.5.") from None
