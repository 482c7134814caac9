"""A run keeps the rules that its data was read by, whatever later releases would make of that data."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from lorakit.adapter.manifest import Manifest, read_manifest
from lorakit.errors import UserError
from lorakit.recipe import DATA_VERSION, Recipe
from lorakit.system.ledger import NEW_RUN, RUN


def with_data_version(recipe: Recipe, *, overwrite: bool = False) -> Recipe:
    """The recipe with data.version filled in."""
    earlier = _run_to_resume(recipe, overwrite)
    version = recipe.data.version or (earlier.data_version if earlier else DATA_VERSION)
    return dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, version=version))


def _run_to_resume(recipe: Recipe, overwrite: bool) -> Manifest | None:
    output = Path(recipe.output)
    published, stopped = _first_manifest([output]), _first_manifest([*output.glob(f"{RUN}/checkpoint-*")])
    if not overwrite:
        return published or stopped
    # With --overwrite, only the very command that was stopped resumes.
    stopped = _first_manifest([*output.glob(f"{NEW_RUN}/checkpoint-*")]) or (None if published else stopped)
    same_data = stopped and stopped.section("data").get("train") == recipe.data.train
    return stopped if same_data else None


def _first_manifest(folders: list[Path]) -> Manifest | None:
    for folder in folders:
        with suppress(UserError):  # A damaged one is reported when the run is opened.
            if manifest := read_manifest(folder):
                return manifest
    return None
