"""Writes SNIPS's tagged words as function calls: python scripts/snips.py SOURCE TARGET

SOURCE has train/, dev/ and test/, each with a request, its tags and its intent on the lines of three files.
"""

import json
import sys
from pathlib import Path


def call(words: list[str], tags: list[str], intent: str) -> dict[str, object]:
    """A slot that comes twice has a list."""
    slots: dict[str, list[str]] = {}
    for word, tag in zip(words, tags, strict=True):
        if tag.startswith("B-"):
            slots.setdefault(tag[2:], []).append(word)
        elif tag.startswith("I-"):
            slots[tag[2:]][-1] += f" {word}"
    arguments = {slot: values if len(values) > 1 else values[0] for slot, values in slots.items()}
    return {"name": intent, "arguments": arguments}


def main(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for split in ("train", "dev", "test"):
        files = [
            (source / split / name).read_text("utf-8").splitlines() for name in ("seq.in", "seq.out", "label")
        ]
        with (target / f"{split}.jsonl").open("w", encoding="utf-8") as rows:
            for request, tags, intent in zip(*files, strict=True):
                answer = json.dumps(call(request.split(), tags.split(), intent.strip()), ensure_ascii=False)
                print(json.dumps({"prompt": " ".join(request.split()), "completion": answer}), file=rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
