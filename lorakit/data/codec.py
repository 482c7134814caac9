"""Text to ids and back, such that a user's text stays text."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from lorakit.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Codec:
    """A view of a tokenizer in which only the `matched` special tokens are recognised in text.

    Any other, such as a literal <|endoftext|> in a message, is encoded as the characters it is made of.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", matched: Iterable[str] = ()) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise UserError(
                f"{tokenizer.name_or_path}: lorakit needs a tokenizer.json with an end-of-text token. "
                "Choose a model that has one."
            )
        self.end_id: int = tokenizer.eos_token_id
        self.start_id: int = self.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.expects_start = tokenizer("a").input_ids[0] == self.start_id
        """Whether the model saw a start token before every text in pretraining. GPT-2 did not."""

        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        wanted = set(matched)
        for token in definition["added_tokens"]:
            token["special"] = token["special"] and token["content"] not in wanted
        self._added = {token["id"]: token["content"] for token in definition["added_tokens"]}
        self._backend = Tokenizer.from_str(json.dumps({**definition, "truncation": None, "padding": None}))
        self._backend.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing put before or after. Runs on all cores."""
        return [each.ids for each in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        # The byte-level decoder garbles added tokens such as <José>, so they bypass it.
        return "".join(
            "".join(self._added[id_] for id_ in run) if added else self._backend.decode(list(run))
            for added, run in itertools.groupby(map(int, ids), key=self._added.__contains__)
        )
