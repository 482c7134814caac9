"""What `lorakit preview --records` makes of a file, with the defaults on."""

import io
import json
import re
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from lorakit.cli import main
from lorakit.errors import UserError


class Preview(NamedTuple):
    records: list[dict]
    told: str

    @property
    def texts(self):
        """A record of one field is its text, and any other a tuple."""
        values = [tuple(record.values()) for record in self.records]
        return [value[0] if len(value) == 1 else value for value in values]

    @property
    def dropped(self):
        counts = re.findall(r"Dropped (.+): ([\d,]+)\.", self.told)
        return {reason: int(count.replace(",", "")) for reason, count in counts}


def preview(path, **data_keys):
    """A refusal is raised, with its message."""
    flags = [f"--data.{key}={value}" for key, value in data_keys.items()]
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(["preview", str(path), "--records", *flags])
    if status == 2:
        raise UserError(err.getvalue())
    assert status == 0, err.getvalue()
    return Preview([json.loads(line) for line in out.getvalue().split("\n") if line], err.getvalue())


def rows(path, **data_keys):
    """Every cell of every row, through a template that writes the row whole."""
    whole = {"prompt_template": "{{ row | tojson }}", "completion_template": "{{ row | length }}"}
    return [json.loads(record["prompt"]) for record in preview(path, **whole, **data_keys).records]


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, str | bytes) else json.dumps(content))
    return out.getvalue()
