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

    @property
    def said(self):
        """Of a chat: the messages without their speakers."""
        return [record["text"] for record in self.records]

    @property
    def unsaid(self):
        """Of a chat: the dropped messages, by reason."""
        return {re.sub(r"^messages \((.*)\)$", r"\1", reason): n for reason, n in self.dropped.items()}


def preview(path, **data_keys):
    """A refusal is raised, with its message."""
    flags = [f"--data.{key}={value}" for key, value in data_keys.items()]
    return _preview(path, "--records", *flags)


def learned_texts(path, model, **data_keys):
    """Of each training example, the text that is in the loss mask. Nothing is held out by chance."""
    flags = [f"--data.{key}={value}" for key, value in {"eval_fraction": 0, **data_keys}.items()]
    examples = _preview(path, "--examples", "--model.name", model, *flags).records
    return ["".join(span["text"] for span in example["spans"] if span["learned"]) for example in examples]


def _preview(path, *flags):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(["preview", str(path), *flags])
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
