"""The data that stored weights have seen: in their own run, and in the runs that they continue or mix."""

import copy
import glob
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lorakit.adapter.manifest import Manifest
from lorakit.adapter.open import SavedModel, open_named
from lorakit.data.answers import AnswerConfig
from lorakit.data.dataset import TOKENS, TokenizedData
from lorakit.data.prepare import answer_keys, open_tokenized, prepare, source_hashes
from lorakit.data.records import drops
from lorakit.data.sources.opening import split_names
from lorakit.data.split import Mask
from lorakit.errors import UserError
from lorakit.recipe import IN_MEMORY, ROW_KEYS, Data, Recipe
from lorakit.recipe_file import load_recipe
from lorakit.system.file_names import KEPT

logger = logging.getLogger(__name__)

_PATH_KEYS = ("train", "eval", "speakers")


def trainings(saved: SavedModel) -> list[Manifest]:
    """The record of each such run, its own first. A base has none."""
    if not saved.manifest:
        return [Manifest.unknown(saved.name, saved.template_config)] if saved.lora else []
    return _trainings(saved.manifest, saved.source.trust_remote_code)


def _trainings(record: Manifest, trusted: bool) -> list[Manifest]:
    if record.parts:
        earlier = [run for part in record.parts for run in _trainings(part, trusted)]
        return [record, *earlier] if record.data_fingerprint else earlier
    try:
        start = started_from(record, trusted)
    except UserError:
        return [record, Manifest.unknown(record.section("model")["name"], record.template)]
    return [record, *(trainings(start) if start else [])]


def started_from(record: Manifest, trusted: bool) -> SavedModel | None:
    """The adapter or trained model that a run began with. None if that was a plain base."""
    name, identity = record.section("model").get("name"), record.run.get("identity", {}).get("model.name")
    if not (name and record.base):
        return None
    is_base = name == record.base.name or identity == record.base.fingerprint
    kept = [Path(record.run_folder, KEPT, identity)] if record.run_folder and identity else []
    for folder in filter(Path.is_dir, [*kept, Path(name)]):
        with suppress(UserError):
            start = open_named(folder, trusted)
            if identity in (None, start.source.identity):
                return start if start.lora or start.manifest else None
    if is_base:
        return None
    raise UserError(f"Training began from {name}, which is gone or has changed.")


def training_data(saved: SavedModel, run: Manifest, moved: Data | None = None) -> TokenizedData:
    """The very tokens of one of `trainings(saved)`: as they were kept, or else made again and compared."""
    name, fingerprint = run.recipe.get("output") or saved.name, run.data_fingerprint
    if not (fingerprint and run.section("data").get("train")):
        raise UserError(f"This machine does not know what {name} was trained on.")
    # A mix has given its parts' added tokens new ids.
    is_mix = saved.lora and saved.manifest and saved.manifest.made_by == "mix"
    tokenizer = (
        replace(saved.source, adapter=None).load_tokenizer() if is_mix else copy.deepcopy(saved.tokenizer)
    )
    for folder in filter(None, [saved.manifest.run_folder if saved.manifest else None, run.run_folder]):
        if kept := open_tokenized(Path(folder, KEPT, fingerprint), tokenizer):
            return kept

    from lorakit.compat import tokenize_again

    earlier = _known(saved, [run for part in run.parts for run in _trainings(part, False)])
    if again := tokenize_again(_recipe_of(run, moved), tokenizer, run, inherited_settings(run), earlier):
        return again
    raise UserError(
        f"The tokens that {name} was trained on are not kept, and its data is gone, has changed, "
        "or was read otherwise by an earlier release."
    )


def earlier_data(start: SavedModel) -> list[TokenizedData]:
    """All that can be found of what a model has learned."""
    return _known(start, trainings(start))


def inherited_settings(record: Manifest | None) -> dict[str, Any]:
    """How a run read its data: by its own keys, and by those that it took over from the run before."""
    if not record:
        return {}
    handed_down = inherited_settings(record.parts[0] if record.parts else None)
    own = (record.section("data") | record.section("chat")).items()
    keys = {
        key: value for key, value in handed_down.items() if key not in ROW_KEYS
    } | record.template.row_keys
    keys |= {key: value for key, value in own if value not in (None, [])}
    config = record.template
    return keys | {
        "format": config.format,
        "has_people": config.has_people,
        "private_words": record.private_words,
    }


def _known(saved: SavedModel, runs: Iterable[Manifest]) -> list[TokenizedData]:
    found = []
    for run in runs:
        try:
            found.append(training_data(saved, run))
        except UserError as error:
            logger.info(f"{error} So rows that it has seen cannot be told from new ones.")
    return found


def data_for(
    recipe: Recipe, start: SavedModel, learned: list[TokenizedData], stopped: Manifest | None = None
) -> TokenizedData:
    """What a run trains on. One that was `stopped` has kept it. Nothing `learned` is held out."""
    limit, settings = start.source.position_limit, inherited_settings(start.manifest)
    if stopped and (kept := _data_to_resume(stopped, recipe, start, settings, learned)):
        return kept
    config, answers = start.template_config, _learned_answers(recipe, start, learned)
    return prepare(
        recipe, start.tokenizer, limit, config, settings=settings, earlier=learned, learned_answers=answers
    )


def _learned_answers(recipe: Recipe, start: SavedModel, learned: list[TokenizedData]) -> list[AnswerConfig]:
    """As the model has saved them, or else as its data shows."""
    if recipe.train.method == "scratch" or not start.template_config.has_answers:
        return []
    shown = [data.answers for data in learned if data.template.config.has_answers]
    return shown if shown and not start.answers.is_found else [start.answers]


def _data_to_resume(
    run: Manifest, recipe: Recipe, start: SavedModel, settings: dict[str, Any], earlier: list[TokenizedData]
) -> TokenizedData | None:
    """The tokens that a run began with, unless `recipe` now names other data or reads it otherwise."""
    asked, began = _reading(asdict(recipe)), _reading(run.recipe)
    is_read_alike = all(began.get(key, value) == value for key, value in asked.items())
    names, old_names = _names(asdict(recipe)), _names(run.recipe)
    is_named_alike = [*map(os.path.basename, names)] == [*map(os.path.basename, old_names)]
    folder = Path(run.run_folder or "", KEPT, run.data_fingerprint or "")
    kept, keys = open_tokenized(folder, copy.deepcopy(start.tokenizer)), answer_keys(recipe)
    if not kept or (is_read_alike and kept.summary.answer_keys != keys):
        from lorakit.compat import tokenize_again

        same_length = replace(recipe.data, max_length=recipe.data.max_length or run.max_length)
        kept = tokenize_again(
            replace(recipe, data=same_length),
            copy.deepcopy(start.tokenizer),
            run,
            settings,
            earlier,
            learned_answers=_learned_answers(recipe, start, earlier),
            limit=start.source.position_limit,
            may_be_cached=is_read_alike and is_named_alike and not keys,
        )
    elif not is_read_alike:
        return None
    elif is_named_alike and (gone := list(filter(_is_gone, old_names))) and any(map(_is_gone, names)):
        kept_at = (kept.folder / TOKENS).stat().st_mtime_ns
        if any(Path(name).is_file() and Path(name).stat().st_mtime_ns > kept_at for name in names):
            return None  # Another of its files was changed.
        logger.info(f"{gone[0]} is gone, so the run has the tokens that it kept.")
    elif source_hashes(recipe, settings) != kept.summary.sources:
        return None
    return open_tokenized(kept.folder, start.tokenizer) if kept else None


def held_out_data(saved: SavedModel, learned: list[TokenizedData]) -> TokenizedData:
    """That of the model's own run, if it held any out."""
    advice = "Name the text to measure on with --data FILE, or in Python as data=rows."
    run = saved.manifest or Manifest.unknown(saved.name, saved.template_config)
    try:
        is_open = learned and learned[0].fingerprint == run.data_fingerprint
        data = learned[0] if is_open else training_data(saved, run)
    except UserError as error:
        raise UserError(f"{error} {advice}") from error
    if not data.validation:
        raise UserError(f"Nothing was held out in training. {advice}")
    return data


def data_to_score(
    saved: SavedModel, learned: list[TokenizedData], data: Data, given: dict[str, Any], metrics: Sequence[str]
) -> TokenizedData:
    """`data` as the training split of a TokenizedData, read as training read. Keys in `given` win."""
    config, settings = saved.template_config, inherited_settings(saved.manifest)
    keys = {"format": config.format, "max_length": saved.manifest.max_length} if saved.manifest else {}
    is_alike = saved.manifest and given.get("format", config.format) == config.format
    chat = saved.manifest.section("chat") if saved.manifest and is_alike else {}
    recipe = load_recipe(None, {"data": keys | given | {"train": data, "eval_fraction": 0}, "chat": chat})
    [first, *_] = _names(asdict(recipe))
    if "split" not in given and (splits := split_names(first, recipe.data)):
        split = next((name for name in ("test", "validation", "valid", "dev") if name in splits), splits[0])
        logger.info(f"The data's splits are {', '.join(splits)}. This is {split}; --split names another.")
        recipe = replace(recipe, data=replace(recipe.data, split=split))
    limit, settings = saved.source.position_limit, settings if is_alike else {}
    tokens = prepare(
        recipe,
        saved.tokenizer,
        limit,
        config,
        settings=settings,
        trained=True,
        for_scoring=True,
        has_references=not _writes_arrays(saved, learned, metrics),
    )
    for notice in [*tokens.notices, *drops(tokens.dropped)]:
        logger.info(notice)
    return tokens


def _writes_arrays(saved: SavedModel, learned: list[TokenizedData], metrics: Sequence[str]) -> bool:
    """By what is known of its training. If nothing is, by whether its answers are to be scored as JSON."""
    if not (learned or saved.answers.is_found):
        return bool({"json_match", "field_f1", "valid_json"} & {*metrics})
    known = [saved.answers, *(data.answers for data in learned)]
    schemas = [part for own in known if own.schema for part in own.schema.get("anyOf", [own.schema])]
    texts = [text for data in learned for _, texts, *_ in data.summary.samples for text in texts]
    return any(
        "array" in schema.get("type", "array") for schema in schemas if isinstance(schema, dict)
    ) or any(text.startswith("[") for text in (*saved.answers.labels, *texts))


def seen_examples(data: TokenizedData, learned: list[TokenizedData]) -> Mask:
    """The examples that the model was trained on."""
    split, by_passage = data.validation or data.train, data.template.config.is_cut_anywhere
    seen = split.found_in((earlier.train for earlier in learned), by_passage=by_passage)
    files = {file for earlier in learned for file in earlier.summary.sources[:1]}
    if not (seen.any() or data.validation) and files & {*data.summary.sources}:
        seen = ~seen  # The very file of training, with its prompts laid out otherwise.
    return seen


def _recipe_of(run: Manifest, moved: Data | None) -> Recipe:
    """The keys that decide the data, with nothing left to guess."""
    data = run.section("data") | {"format": run.template.format, "max_length": run.max_length, "schema": None}
    if moved is not None:
        data["train"] = moved
    train = {key: value for key, value in run.section("train").items() if key in ("seed", "objective")}
    return load_recipe(None, {"data": data, "chat": run.section("chat"), "train": train})


def _reading(recipe: dict[str, Any]) -> dict[str, Any]:
    """The settings by which the files become tokens."""
    sections = (recipe.get(name, {}) for name in ("data", "chat", "tokens"))
    others = (*_PATH_KEYS, "answers", "schema")
    return {key: value for section in sections for key, value in section.items() if key not in others}


def _names(recipe: dict[str, Any]) -> list[str]:
    values = [(recipe.get("data", {}) | recipe.get("tokens", {})).get(key) or [] for key in _PATH_KEYS]
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


def _is_gone(name: str) -> bool:
    return name != IN_MEMORY and not Path(name).exists() and not glob.glob(name, recursive=True)  # noqa: PTH207
