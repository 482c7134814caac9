"""From a messenger's export to conversations that are fit to train on. No tokenizer is involved.

The steps, in order: read_exports, People.apply, Scrubber.scrub_messages, split_conversations and
hold_out_latest.
"""

from lorakit.data.chats.conversations import Conversation, hold_out_latest, split_conversations
from lorakit.data.chats.export import Export
from lorakit.data.chats.files import export_files
from lorakit.data.chats.people import People
from lorakit.data.chats.reader import read_exports, recognise_export
from lorakit.data.chats.roles import ROLES, read_role_rows
from lorakit.data.chats.scrub import Scrubber
from lorakit.data.chats.summary import Summary, summarise

__all__ = [
    "ROLES",
    "Conversation",
    "Export",
    "People",
    "Scrubber",
    "Summary",
    "export_files",
    "hold_out_latest",
    "read_exports",
    "read_role_rows",
    "recognise_export",
    "split_conversations",
    "summarise",
]
