"""The data that a stored model was trained on, or is to be measured on, read the way training read it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorakit.adapter.manifest import Manifest
from lorakit.adapter.saved import SavedModel
from lorakit.data.dataset import Split
from lorakit.data.prepare import TokenizedData, prepare
from lorakit.data.sources.splits import held_out_files
from lorakit.errors import UserError
from lorakit.recipe import COLUMN_KEYS, Recipe
from lorakit.recipe_file import load_recipe
from lorakit.rows import IN_MEMORY, Data
from lorakit.system.text_file import Notify


def held_out_data(
    saved: SavedModel, data: Data | None, reading: Mapping[str, Any], notify: Notify
) -> TokenizedData:
    """Its validation split is all of `data`, or else training's. Keys in `reading` win over training's."""
    if data is None:
        if reading:
            raise UserError(
                f"{next(iter(reading))} says how to read the data. Name the data too: --data FILE."
            )
        advice = "Name the text to measure on with --data FILE, or in Python as data=rows."
        prepared = _training_data(saved, notify, advice)
        if prepared.validation:
            return prepared
        raise UserError("Nothing was held out in training. Name the text to measure on with --data FILE.")
    as_trained: dict[str, Any] = {}
    if saved.manifest:
        as_trained = {"format": saved.template_config.format, "max_length": saved.manifest.max_length}
        as_trained["version"] = saved.manifest.data_version
        if not reading.keys() & {"format", *COLUMN_KEYS}:
            recipe = saved.manifest.section("data")
            as_trained |= {key: recipe[key] for key in (*COLUMN_KEYS, "unused_columns") if key in recipe}
            as_trained |= saved.template_config.row_keys
    as_held_out = load_recipe(
        None, {"data.eval": data, "data.version": as_trained.get("version")}, needs_data=False
    ).data
    if isinstance(name := as_held_out.eval, str) and (files := held_out_files(name, as_held_out)):
        notify(f"{name} has splits. The loss is measured on {', '.join(map(os.path.basename, files))}.")
        data = files
    keys = {**as_trained, **reading, "train": data, "eval_fraction": 0}
    chat = (
        saved.manifest.section("chat")
        if saved.manifest and keys["format"] == saved.template_config.format
        else {}
    )
    prepared = _prepare(saved, load_recipe(None, {"data": keys, "chat": chat}))
    for message in [
        *prepared.notices,
        *(f"Dropped: {why}: {count:,}" for why, count in prepared.dropped.items()),
    ]:
        notify(message)
    return replace(prepared, validation=prepared.train)


def training_examples(saved: SavedModel, notify: Notify) -> Split:
    return _training_data(saved, notify, "Memorization can only be measured where that data is.").train


def training_recipe(manifest: Manifest, train: Data | None = None) -> Recipe:
    """The keys that decide the data, with nothing left to guess. `train` is that data, handed over again."""
    data = manifest.section("data") | {"format": manifest.template.format, "max_length": manifest.max_length}
    data["version"] = manifest.data_version
    if train is not None:
        data["train"] = train
    trained = manifest.section("train")
    keys = {"train.seed": trained.get("seed", 0), "train.objective": trained.get("objective", "sft")}
    return load_recipe(None, {"data": data, "chat": manifest.section("chat"), **keys})


def data_has_changed(saved: SavedModel, train: Data | None = None) -> bool:
    manifest = saved.manifest
    if manifest and manifest.section("data").get("eval") == IN_MEMORY:
        return False  # The fingerprint covers those rows too, so it cannot tell.
    try:
        return (
            not manifest
            or _prepare_as_trained(saved, manifest, train).fingerprint != manifest.data_fingerprint
        )
    except UserError:
        return True


def _training_data(saved: SavedModel, notify: Notify, advice: str) -> TokenizedData:
    folder = saved.folder
    if not (saved.manifest and saved.manifest.section("data").get("train")):
        raise UserError(f"Neither {folder} nor this machine knows what it was trained on. {advice}")
    try:
        prepared = _prepare_as_trained(saved, saved.manifest)
    except UserError as error:
        raise UserError(f"Cannot read the data that {folder} was trained on. {error} {advice}") from error
    if prepared.fingerprint != saved.manifest.data_fingerprint:
        notify("The data has changed since training, so what is held out now may have been trained on.")
    return prepared


def _prepare_as_trained(saved: SavedModel, manifest: Manifest, train: Data | None = None) -> TokenizedData:
    return _prepare(saved, training_recipe(manifest, train), manifest.cache_key)


def _prepare(saved: SavedModel, recipe: Recipe, cache_key: str | None = None) -> TokenizedData:
    limit, config = saved.source.position_limit, saved.template_config
    return prepare(recipe, saved.tokenizer, limit, config, trained=True, cache_key=cache_key)
