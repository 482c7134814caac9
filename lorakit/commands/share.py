"""lorakit share: a checked copy that is fit to hand to others."""

import logging
import os
from pathlib import Path

from lorakit.commands import command
from lorakit.errors import UserError
from lorakit.recipe import Data, Device
from lorakit.results import ShareResult

logger = logging.getLogger(__name__)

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
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the base model run its own code, or load from a pickle.
    """
    if public and not push:
        raise UserError("--public is about an upload. Name the repository too: --push your-name/my-model.")

    from lorakit.adapter.write import exporting
    from lorakit.export.share import open_shareable, public_base, write_copy
    from lorakit.export.upload import check_hub_id, upload

    for flag, name in (("--push", push), ("--base", base)):
        if name is not None:
            check_hub_id(name, flag)
    saved = open_shareable(adapter, trust_remote_code)
    its_base = public_base(saved, base, is_pushed=bool(push))
    folder = Path(output or f"{saved.folder}-shared").expanduser().resolve()
    with exporting(folder, "share", [saved.source], overwrite) as staging:
        files, probed, findings = write_copy(saved, its_base, staging, data, device)
        if findings and not allow_findings:
            more = f"\n  And {len(findings) - 10:,} more." if len(findings) > 10 else ""
            listed = "".join(f"\n  {finding}." for finding in findings[:10])
            raise UserError(
                f"{adapter} may give private values away, so no copy was made.{listed}{more}\n"
                "Take them out of a file that you edited, or train again with chat.scrub on or the data "
                "mended. If they are no secret, pass --allow_findings."
            )
    logger.info(_WARNING)
    return ShareResult(
        output=str(folder),
        findings=findings,
        probed=probed,
        names=list(saved.template_config.tokens),
        url=upload(folder, files, push, public=public) if push else None,
    )
