"""The private values that scrubbing replaces, for `preview` to show."""

from collections import Counter, deque

from lorakit.data.chat_format import Chat, chosen_messages
from lorakit.data.dialogues import Dialogues
from lorakit.data.formats import open_data
from lorakit.data.sources.opening import held_out_sources
from lorakit.data.tally import Tally
from lorakit.privacy.scrub import Kind, Scrubber
from lorakit.recipe import Recipe


def replaced_values(recipe: Recipe) -> Counter[tuple[Kind, str]]:
    """What scrubbing takes out of a chat. The data is read again, since the cache must not hold these."""
    tally, scrubber = Tally(), Scrubber(recipe.chat.private_words)
    format_, sources = open_data(recipe.data, tally)
    eval_sources = held_out_sources(recipe.data, tally, format_.wants)
    if not isinstance(format_, Chat):
        dialogues = Dialogues(recipe.chat, None, "", tally, checks=False)
        deque(dialogues.prepared(format_.records([*sources, *eval_sources], recipe.data, tally)), 0)
        return (dialogues.scrubber or scrubber).replaced
    export, later = chosen_messages(sources, eval_sources, recipe, tally, check_names=False)
    scrubber.scrub_messages([*export.messages, *later])
    return scrubber.replaced
