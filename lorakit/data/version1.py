"""Pairs and roles under data.version 1, the first release's rules. Its runs and adapters keep them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from lorakit.data import columns, cutting
from lorakit.data.chat_template import ChatTemplate
from lorakit.data.columns import cell_text, known_column
from lorakit.data.formats import Format, Pairs
from lorakit.data.records import Conversation, plain
from lorakit.data.sources.source import Source
from lorakit.data.tally import Tally
from lorakit.data.template import TemplateConfig
from lorakit.errors import UserError
from lorakit.recipe import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PlainPairs(Pairs):
    """Always in our plain template, without a system prompt, and cut like any other example."""

    max_length = 1024
    cut = staticmethod(cutting.split)
    read = Format.read

    def parse(self, source: Source, data: DataSection, tally: Tally) -> Iterator[Conversation]:
        rows = source.rows(tally)
        if (first := next(rows, None)) is None:
            return
        asks = data.prompt_column or known_column(first, columns.PROMPT_NAMES)
        answers = data.completion_column or known_column(first, columns.COMPLETION_NAMES)
        if not asks or not answers or plain(asks) == plain(answers):
            raise columns.unclear(first, "data.prompt_column and data.completion_column to two of them")
        is_alpaca = not data.prompt_column and plain(asks) == "instruction"
        for row in itertools.chain([first], rows):
            prompt, completion = cell_text(row, asks, tally), cell_text(row, answers, tally)
            context_column = known_column(row, ("input", "context")) if is_alpaca else None
            if context_column and (context := cell_text(row, context_column, tally)).strip():
                prompt = f"{prompt}\n\n{context}"
            if completion.strip():
                yield Conversation.pair(prompt, completion, row.origin)
            else:
                tally.dropped["rows without a completion"] += 1


class ModelTemplate(ChatTemplate):
    """The model's own chat template. It is only ever given placeholders, never the user's text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: TemplateConfig) -> None:
        super().__init__(tokenizer, config)
        self._gaps = lru_cache(maxsize=1024)(self._encode_gaps)
        _, before, after = self._render(("user", "assistant"))
        self.lead = " " if before.endswith(" ") else ""
        special = [id_ for id_ in self._ids(after) if id_ in self.tokenizer.added_ids.values()]
        if not special:
            raise self._misfit("it ends the assistant's turn with no special token", "Choose another model")
        self.turn_end_id = special[0]
        self.stop_ids.append(self.turn_end_id)

    def gaps(self, speakers: Sequence[str]) -> list[list[int]]:
        return self._gaps(tuple(speakers))

    def _encode_gaps(self, roles: tuple[str, ...]) -> list[list[int]]:
        return [self._ids(gap.removesuffix(self.lead)) for gap in self._render(roles)]

    def _render(self, roles: tuple[str, ...]) -> list[str]:
        advice = "Mend that conversation, or use chat.rename or chat.leave_out"
        # A role is written between the messages, where special tokens count.
        if odd := [role for role in roles if not re.fullmatch(r"[\w -]+", role)]:
            raise self._misfit(f"{odd[0]!r} is not a role", advice)
        messages = [{"role": role, "content": f"\ue000{n}\ue000"} for n, role in enumerate(roles)]
        try:
            parts = self.tokenizer.pretrained.apply_chat_template(messages, tokenize=False).split("\ue000")
        except TemplateError as error:
            raise self._misfit(str(error), advice) from error
        if parts[1::2] != [str(n) for n in range(len(roles))]:
            raise self._misfit(f"it drops or reorders turns by {', '.join(dict.fromkeys(roles))}", advice)
        return parts[::2]

    def _ids(self, gap: str) -> list[int]:
        return self.tokenizer.pretrained(gap, add_special_tokens=False).input_ids

    def _misfit(self, cause: str, advice: str) -> UserError:
        return UserError(f"The model's chat template cannot be used ({cause}). {advice}.")
