"""Writes the recipe reference and the schema from lorakit/recipe/keys.py: python -m scripts.reference"""

import json
from pathlib import Path
from typing import Any

from lorakit.recipe.load import KEYS, expected
from lorakit.recipe.schema import recipe_schema

ROOT = Path(__file__).parents[1]
OPENING = """\
# Recipe keys

Every key is also a flag of `fit` and `preview`. [Recipes](recipes.md) has the rules for writing them.
`make reference` writes this page from [keys.py](../lorakit/recipe/keys.py).
"""
HEADER = "| Key | Takes | Default | Meaning |\n|---|---|---|---|\n"


def generated_files() -> dict[Path, str]:
    schema = recipe_schema()
    page = OPENING
    for name, entry in schema["properties"].items():
        page += f"\n## {name}\n\n{entry['description'].rstrip('.')}.\n"
        if keys := entry.get("properties"):
            page += "\n" + HEADER + "".join(_row(f"{name}.{key}", each) for key, each in keys.items())
    return {
        ROOT / "docs/recipe-keys.md": page,
        ROOT / "docs/recipe.schema.json": json.dumps(schema, indent=2) + "\n",
    }


def _row(key: str, entry: dict[str, Any]) -> str:
    declared, default = KEYS[key], entry.get("default")
    takes = ", ".join(map(str, filter(None, [expected(declared.type), declared.metadata.get("range")])))
    written = default if isinstance(default, str) else json.dumps(default)
    shown = "" if default in (None, []) else f"`{written}`"
    meaning = entry["description"].replace("<", "&lt;")
    return f"| `{key}` | {takes} | {shown} | {meaning} |\n"


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_bytes(content.encode())
