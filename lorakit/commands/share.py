"""lorakit share: a checked copy that is fit to hand to others."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lorakit.display.console import notice
from lorakit.errors import UserError
from lorakit.recipe.keys import Device
from lorakit.results import ShareResult

if TYPE_CHECKING:
    from lorakit.adapter.manifest import Base, Manifest
    from lorakit.adapter.saved import SavedModel
    from lorakit.privacy.values import PrivateValue

MAX_PROBED = 500
_SHOWN_FINDINGS = 10
_WARNING = (
    "A model can still give away what it was trained on: names, places, plans, opinions, whole messages, and "
    "numbers that other prompts draw out. No check rules that out. Share it only with people who may read "
    "the data, and ask those who wrote it."
)


def share(
    adapter: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    push: str | None = None,
    public: bool = False,
    base: str | None = None,
    allow_findings: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> ShareResult:
    """Copy an adapter without its data and paths, and check that it gives no private value away.

    Args:
        adapter: A folder that fit or merge wrote.
        output: The folder to write. Default: the adapter's, with -shared at the end.
        push: A Hub repository to upload the copy to, such as your-name/my-model.
        public: Let that repository be public. By default it is private.
        base: The base model's Hub id, if training took it from a local folder.
        allow_findings: Write the copy although a private value was found, such as a public hotline.
        overwrite: Replace an earlier copy, once the new one is whole.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    from lorakit.adapter.output import publishing
    from lorakit.adapter.saved import open_named
    from lorakit.export.share import local_paths, scan, shared_manifest, write_copy
    from lorakit.export.upload import check_hub_id, upload

    if public and not push:
        raise UserError("--public is about an upload. Name the repository too: --push your-name/my-model.")
    for flag, name in (("--push", push), ("--base", base)):
        if name is not None:
            check_hub_id(name, flag)
    saved = open_named(adapter, trust_remote_code)
    if saved.manifest is None or not Path(adapter).expanduser().is_dir():
        raise UserError(f"{adapter} is not a folder that lorakit wrote. Name the output of fit or merge.")
    folder = Path(output or f"{saved.folder}-shared").expanduser().resolve()
    _check_output(folder, saved, overwrite)
    manifest = shared_manifest(saved.manifest, _public_base(saved, base, is_pushed=bool(push)))

    values, probed, findings = _probe(saved, saved.manifest, device)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with publishing(folder) as staging:
            write_copy(saved, manifest, staging)
            findings += scan(staging, manifest, values, local_paths(saved))
            if findings and not allow_findings:
                raise _refusal(adapter, findings)
            files = sorted(path.name for path in staging.iterdir())
    finally:
        with suppress(OSError):
            folder.rmdir()  # Only succeeds if nothing was written.
    notice(_WARNING)
    return ShareResult(
        output=str(folder),
        findings=findings,
        probed=probed,
        names=list(manifest.template.tokens),
        url=upload(folder, files, push, public=public) if push else None,
    )


def _check_output(folder: Path, saved: "SavedModel", overwrite: bool) -> None:
    """Whatever else lay in the folder would be handed on with the copy."""
    from lorakit.adapter.manifest import read_manifest
    from lorakit.adapter.output import check_writable, is_half_published

    check_writable(folder)
    if is_half_published(folder) or not (present := {path.name for path in folder.glob("*")}):
        return
    earlier = read_manifest(folder)
    is_copy = earlier and not earlier.data_fingerprint and present <= set(earlier.files)
    if not is_copy or folder in (saved.source.folder, saved.source.adapter):
        raise UserError(f"{folder} holds other files than an earlier copy. Choose another --output.")
    if not overwrite:
        raise UserError(f"{folder} already holds a copy. Choose another --output, or pass --overwrite.")


def _public_base(saved: "SavedModel", hub_id: str | None, *, is_pushed: bool) -> "Base | None":
    """The base as others can find it. An adapter needs the very weights that it was trained on."""
    from lorakit.adapter.manifest import Base
    from lorakit.model.source import resolve_source
    from lorakit.recipe.keys import ModelSection

    source, base = saved.source, saved.manifest.base if saved.manifest else None
    if saved.lora:
        base = Base.of(source)
    if hub_id:
        named = resolve_source(ModelSection(name=hub_id))
        if not base or named.fingerprint != base.fingerprint:
            raise UserError(f"--base: {hub_id} is not the model that training started from. Check the id.")
        return Base(hub_id, named.revision, named.fingerprint)
    if base is None or base.revision:
        return base
    if not saved.lora:
        return None
    problem = f"The base model is a local folder, which the copy names only as {source.folder.name}."
    advice = "Pass its Hub id as --base, or run `lorakit merge` and share the merged model."
    if is_pushed:
        raise UserError(f"{problem} {advice}")
    notice(f"{problem} It loads only where the working directory has that folder. {advice}")
    return Base(source.folder.name, None, base.fingerprint)


def _probe(
    saved: "SavedModel", manifest: "Manifest", device: Device
) -> tuple[list["PrivateValue"], int | None, list[str]]:
    """The data's private values, how many of them the model was asked for, and which it gave away."""
    from lorakit.adapter.held_out import data_has_changed, training_recipe
    from lorakit.privacy.extraction import drawn_out
    from lorakit.privacy.values import private_values
    from lorakit.system.hardware import choose_hardware

    try:
        recipe = training_recipe(manifest)
        values = private_values(recipe)
    except UserError as error:
        why = f" {error}" if manifest.section("data").get("train") else ""
        notice(f"The training data is not at hand, so nothing was checked for private values.{why}")
        return [], None, []
    if data_has_changed(saved):
        notice("The data has changed since training. Values that it no longer holds are not checked.")
    learned = [value for value in values if value.contexts]
    if len(learned) > MAX_PROBED:
        notice(f"The model is asked for the {MAX_PROBED} most frequent of {len(learned):,} private values.")
    asked, hardware = learned[:MAX_PROBED], choose_hardware(device, "fp32")
    hits = drawn_out(saved.load(hardware), saved.template, asked, recipe) if asked else []
    # Any model goes on from "New" to "York". That is no leak, unlike a number that an earlier run taught.
    if (words := [hit for hit in hits if hit.kind == "word"]) and (original := saved.load_original(hardware)):
        common = drawn_out(original, saved.template, words, recipe)
        hits = [hit for hit in hits if hit not in common]
    return values, len(asked), [f"The model writes {hit}" for hit in hits]


def _refusal(adapter: object, findings: list[str]) -> UserError:
    more = len(findings) - _SHOWN_FINDINGS
    listed = "".join(f"\n  {each}." for each in findings[:_SHOWN_FINDINGS])
    return UserError(
        f"{adapter} gives private values away, so no copy was made.{listed}"
        + (f"\n  And {more:,} more." if more > 0 else "")
        + "\nTrain again without them: as a chat with chat.scrub on, or with the data mended. "
        "If they are no secret, pass --allow_findings."
    )
