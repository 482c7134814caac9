"""What `lorakit preview --examples` makes of some data, with the defaults on."""

import json
import re
from typing import NamedTuple

import pytest

from lorakit.commands.preview import print_examples

CHATML = (
    "{% for m in messages %}{{ '<|go|>' + m.role + '\n' + m.content + '<|stop|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|go|>assistant\n' }}{% endif %}"
)


class Examples(NamedTuple):
    rows: list[dict]
    told: str

    @property
    def ids(self):
        return [row["input_ids"] for row in self.rows]

    @property
    def texts(self):
        return ["".join(span["text"] for span in row["spans"]) for row in self.rows]

    @property
    def learned(self):
        return "".join(span["text"] for row in self.rows for span in row["spans"] if span["learned"])

    @property
    def dropped(self):
        counts = re.findall(r"Dropped (.+): ([\d,]+)\.", self.told)
        return {reason: int(count.replace(",", "")) for reason, count in counts}


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.jsonl"):
        """Text as it is, or rows as JSON Lines. A tuple is a speaker and a text."""
        if isinstance(content, list):
            rows = ({"speaker": row[0], "text": row[1]} if isinstance(row, tuple) else row for row in content)
            content = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def examples(write, tiny, capsys):
    def examples(content, name="a.jsonl", *, model=tiny, chat=None, train=None, add=(), **data):
        """Nothing is held out unless that is asked for, since only training examples are printed."""
        capsys.readouterr()
        settings = {"data": {"eval_fraction": 0} | data, "chat": chat or {}, "train": train or {}}
        print_examples(write(content, name), model={"name": model}, tokens={"add": list(add)}, **settings)
        out, err = capsys.readouterr()
        return Examples([json.loads(line) for line in out.split("\n") if line], err)

    return examples


@pytest.fixture(scope="session")
def with_template(save_random_model, tokenizer_folder):
    from transformers import AutoTokenizer

    def save(before=""):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
        tokenizer.add_tokens(["<|go|>", "<|stop|>"], special_tokens=True)
        tokenizer.chat_template = before + CHATML
        return save_random_model("gpt2", tokenizer, n_layer=1, n_embd=16, n_head=2, n_positions=256)

    return save


@pytest.fixture(scope="session")
def instruct(with_template):
    return with_template()
