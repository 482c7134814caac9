"""From a messenger's export to conversations that are fit to train on. No tokenizer is involved.

The steps, in order: read_exports, People.apply, Scrubber.scrub_messages, split_conversations and
hold_out_latest.
"""

from lorakit.chats.export import Export
from lorakit.data.messengers.conversations import hold_out_latest, split_conversations
from lorakit.data.messengers.people import People
from lorakit.data.messengers.roles import ROLES, read_role_rows
from lorakit.data.messengers.summary import summarise

__all__ = [
    "ROLES",
    "Export",
    "People",
    "hold_out_latest",
    "read_role_rows",
    "split_conversations",
    "summarise",
]
