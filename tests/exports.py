"""The messengers' readers, called with paths and recipe keys."""

from lorakit.data import messengers
from lorakit.data.sources.source import ChatExport
from lorakit.data.tally import Tally
from lorakit.recipe import DataSection


def read_exports(paths, **keys):
    return messengers.read_exports(map(ChatExport, paths), DataSection(**keys), Tally())


def recognise_export(path, **keys):
    return messengers.recognise_export(path, DataSection(**keys))


def dropped(export):
    return {why.removeprefix("messages (").removesuffix(")"): n for why, n in export.tally.dropped.items()}
