"""The recipe's keys as a JSON schema, with which editors complete and check a recipe as it is typed."""

import json
import math
from typing import Any

from lorakit.recipe.keys import Range
from lorakit.recipe.load import KEYS, recipe_parser


def recipe_schema() -> dict[str, Any]:
    """No key is required, as a recipe may extend another or get its data from a flag."""
    schema = json.loads(recipe_parser().get_completion_script("jsonschema"))
    for section in (schema, *schema["properties"].values()):
        section.get("properties", {}).pop("$schema", None)  # jsonargparse allows this key, and we do not.
        if section is not schema and "properties" in section:
            section["type"] = ["object", "null"]
    for key, declared in KEYS.items():
        entry = schema
        for name in key.split("."):
            entry = entry["properties"][name]
        entry["description"] = " ".join(entry["description"].split())
        if allowed := declared.metadata.get("range"):
            entry |= _bounds(allowed)
    extends = {"type": "string", "description": "Another recipe. This one's keys win over its keys."}
    return {**schema, "title": "lorakit recipe", "properties": {"extends": extends, **schema["properties"]}}


def _bounds(allowed: Range) -> dict[str, float]:
    low = {"minimum" if allowed.low_allowed else "exclusiveMinimum": allowed.low}
    return low if allowed.high == math.inf else {**low, "exclusiveMaximum": allowed.high}
