"""lorakit share: a checked copy that is fit to hand to others."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import Data, Device
from lorakit.results import ShareResult

if TYPE_CHECKING:
    from lorakit.adapter.manifest import Base, Manifest
    from lorakit.adapter.open import SavedModel
    from lorakit.export.leaks import PrivateValue

logger = logging.getLogger(__name__)

_SHOWN_FINDINGS = 10
_WARNING = (
    "A model can still give away what it was trained on: names, places, plans, opinions, whole messages, and "
    "numbers that other prompts draw out. No check rules that out. Share it only with people who may read "
    "the data, and ask those who wrote it."
)


@command
def share(
    adapter: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    push: str | None = None,
    public: bool = False,
    base: str | None = None,
    data: Data | None = None,
    allow_findings: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> ShareResult:
    """Copy an adapter without its data and paths, and check that it gives no private value away.

    Args:
        adapter: A folder that fit, merge or mix wrote.
        output: The folder to write. Default: the adapter's, with -shared at the end.
        push: A Hub repository to upload the copy to, such as your-name/my-model.
        public: Let that repository be public. By default it is private.
        base: The base model's Hub id, if training took it from a local folder.
        data: The training data, if run/ was deleted and the data has moved or was rows in memory.
        allow_findings: Write the copy although it gives a value away, such as a public hotline, or
            cannot be checked.
        overwrite: Replace an earlier copy, once the new one is whole.
        device: auto takes cuda, then mps, then cpu.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    from lorakit.adapter.write import exporting
    from lorakit.export import share as copy
    from lorakit.export.upload import check_hub_id, upload

    if public and not push:
        raise UserError("--public is about an upload. Name the repository too: --push your-name/my-model.")
    for flag, name in (("--push", push), ("--base", base)):
        if name is not None:
            check_hub_id(name, flag)
    saved, manifest = _open(adapter, trust_remote_code)
    folder = Path(output or f"{saved.folder}-shared").expanduser().resolve()
    with exporting(folder, "share", [saved.source], overwrite) as staging:
        copy.write_copy(saved, manifest, _public_base(saved, base, is_pushed=bool(push)), staging)
        values, probed, findings = _probe(saved, manifest, data, device)
        files = copy.shipped_files(staging, folder)
        findings += copy.scan(files, values, copy.local_paths(manifest, saved.folder))
        findings += copy.scan_for_words(files, saved.folder, staging, manifest.private_words)
        if findings and not allow_findings:
            raise _refusal(adapter, findings)
    logger.info(_WARNING)
    return ShareResult(
        output=str(folder),
        findings=findings,
        probed=probed,
        names=list(manifest.template.tokens),
        url=upload(folder, list(files), push, public=public) if push else None,
    )


def _open(name: str | os.PathLike[str], trust_remote_code: bool) -> tuple["SavedModel", "Manifest"]:
    from lorakit.adapter.open import open_named
    from lorakit.system.file_names import GGUF

    folder = Path(name).expanduser().resolve()
    if (folder / GGUF).exists():
        from lorakit.export.gguf import open_gguf

        saved = open_gguf(folder, trust_remote_code)
    else:
        saved = open_named(name, trust_remote_code)
        saved.source.check_finite()  # With nothing to probe, the weights are copied and never loaded.
    if saved.manifest is None or not folder.is_dir():
        raise UserError(f"{name} is not a folder that lorakit wrote. Name the output of fit, merge or mix.")
    return saved, saved.manifest


def _public_base(saved: "SavedModel", hub_id: str | None, *, is_pushed: bool) -> "Base | None":
    """The base as others can find it. An adapter needs the very weights that it was trained on."""
    from lorakit.adapter.manifest import Base
    from lorakit.model.files import find_model
    from lorakit.recipe import ModelSection

    source, base = saved.source, saved.manifest.base if saved.manifest else None
    if saved.lora:
        base = Base.of(source)
    if hub_id:
        named = find_model(ModelSection(name=hub_id))
        if not base or named.fingerprint != base.fingerprint:
            raise UserError(f"--base: {hub_id} is not the model that training started from. Check the id.")
        return Base(hub_id, named.revision, named.fingerprint)
    if saved.lora and not source.revision:
        problem = f"The base model is a local folder, which the copy names only as {source.folder.name}."
        advice = "Pass its Hub id as --base, or run `lorakit merge` and share the merged model."
        if is_pushed:
            raise UserError(f"{problem} {advice}")
        logger.info(f"{problem} It loads only where the working directory has that folder. {advice}")
    return base


def _probe(
    saved: "SavedModel", manifest: "Manifest", moved: Data | None, device: Device
) -> tuple[list["PrivateValue"], int | None, list[str]]:
    """The private values in all that the weights have seen, how many they learned, and the findings."""
    from lorakit.adapter.trained_on import training_data, trainings
    from lorakit.export.leaks import drawn_out, private_values
    from lorakit.system.hardware import choose_hardware

    values, findings, runs = [], [], trainings(saved)
    for run in runs:
        try:
            values += private_values(training_data(saved, run, moved), manifest.private_words, saved.template)
        except UserError as error:
            unless = ", unless --data names that data as it was" if run.data_fingerprint else ""
            findings.append(f"{error} So the model cannot be checked{unless}")
    learned = [value for value in values if value.contexts]
    probed = len(learned) if len(findings) < len(runs) else None
    if learned:
        hits = drawn_out(saved.load(choose_hardware(device, "fp32")), learned)
        findings += [f"The model writes {hit}" for hit in hits]
    return values, probed, findings


def _refusal(adapter: object, findings: list[str]) -> UserError:
    more = len(findings) - _SHOWN_FINDINGS
    listed = "".join(f"\n  {finding}." for finding in findings[:_SHOWN_FINDINGS])
    return UserError(
        f"{adapter} may give private values away, so no copy was made.{listed}"
        + (f"\n  And {more:,} more." if more > 0 else "")
        + "\nTake them out of a file that you edited, or train again with chat.scrub on or the data mended. "
        "If they are no secret, pass --allow_findings."
    )
