"""The messengers' readers with the times and chats that `preview --records` does not print."""

from lorakit.chats import apps
from lorakit.data.records import Tally
from lorakit.recipe import DataSection


def read_exports(paths, **keys):
    return apps.read(paths, DataSection(**keys), Tally())


def recognise_export(path, **keys):
    return apps.recognise(path, DataSection(**keys))


def dropped(export):
    return {why.removeprefix("messages (").removesuffix(")"): n for why, n in export.tally.dropped.items()}
