"""Whatever was released is still there. surface-v1.json is what 870beae gave, and is never written again."""

import json
from pathlib import Path

import pytest

import lorakit
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface-v1.json").read_bytes())


def test_names():
    assert set(RELEASED["names"]) <= set(lorakit.__all__)
    assert all(getattr(lorakit, name) for name in lorakit.__all__)


@pytest.mark.parametrize("function", RELEASED["arguments"])
def test_arguments_keep_their_places_and_defaults_and_new_ones_are_optional(function):
    released, now = set(RELEASED["arguments"][function]), set(surface.arguments(function))
    assert released <= now
    assert all("=" in new for new in now - released)


@pytest.mark.parametrize("verb", RELEASED["flags"])
def test_flags(verb):
    keys = RELEASED["recipe_keys"].keys() - {"extends"} if verb in ("fit", "preview") else ()
    assert {*RELEASED["flags"][verb], *(f"--{key}" for key in keys)} <= set(surface.flags(verb))


def test_recipe_keys_and_their_choices():
    now = surface.recipe_keys()
    for key, choices in RELEASED["recipe_keys"].items():
        assert set(choices) <= set(now[key]), key


@pytest.mark.parametrize("result_class", RELEASED["results"])
def test_result_fields(result_class):
    assert set(RELEASED["results"][result_class]) <= set(surface.fields(result_class))


def test_json_has_the_fields_of_the_result(tiny):
    chat = Path(__file__).parents[1] / "fixtures/v1-stopped/people.txt"
    shown = json.loads(surface.printed("preview", str(chat), "--model.name", tiny, "--json"))
    assert set(RELEASED["results"]["lorakit.commands.preview.PreviewResult"]) <= shown.keys()
    assert set(RELEASED["chat_facts"]) <= shown["chat"].keys()
