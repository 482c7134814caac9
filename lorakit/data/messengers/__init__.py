"""From a messenger's export to conversations that are fit to train on. No tokenizer is involved.

The steps, in order: read_exports, People.apply, Scrubber.scrub_messages, split_conversations and
hold_out_latest.
"""

from lorakit.data.messengers.conversations import hold_out_latest, split_conversations
from lorakit.data.messengers.export import Export
from lorakit.data.messengers.files import export_files
from lorakit.data.messengers.people import People
from lorakit.data.messengers.reader import read_exports, recognise_export, recognise_file
from lorakit.data.messengers.roles import ROLES, read_role_rows
from lorakit.data.messengers.summary import summarise

__all__ = [
    "ROLES",
    "Export",
    "People",
    "export_files",
    "hold_out_latest",
    "read_exports",
    "read_role_rows",
    "recognise_export",
    "recognise_file",
    "split_conversations",
    "summarise",
]
