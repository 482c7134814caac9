"""A conversation with a model, in the template that it was trained on."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.data.chat_template import ChatTemplate, ModelTemplate, SpeakerTemplate, Turn
from lorakit.data.jinja import has_own_template
from lorakit.data.template import RunningTextTemplate, Template
from lorakit.data.tokens import speaker_of
from lorakit.generation.sampling import Sampling, TextStream, continue_ids, continue_texts, prompt_room
from lorakit.results import ChatMessage

OnText = Callable[[str], None]


def template_for_talking(trained: Template, tokenizer: PreTrainedTokenizerBase) -> Template | None:
    """The trained one, if that has turns. Else running text with speakers, or the model's own."""
    if trained.takes_messages:
        return trained
    tokens = [
        each for each in trained.config.tokens if each not in (tokenizer.bos_token, tokenizer.eos_token)
    ]
    if isinstance(trained, RunningTextTemplate) and (
        speakers := tuple(filter(None, map(speaker_of, tokens)))
    ):
        return SpeakerTemplate(tokenizer, replace(trained.config, speakers=speakers), by_lines=True)
    return (
        ModelTemplate(tokenizer, replace(trained.config, turns="model"))
        if has_own_template(tokenizer)
        else None
    )


class Dialogue:
    def __init__(self, model: Any, template: Template, sampling: Sampling, notify: OnText) -> None:
        self._model, self._template, self._sampling, self._notify = model, template, sampling, notify
        self.messages: list[ChatMessage] = []
        self._draws = itertools.count()
        self._has_forgotten = False
        self._speaker_ids = template.speaker_ids if isinstance(template, SpeakerTemplate) else {}

    def say(self, speaker: str, text: str) -> None:
        self.messages.append(ChatMessage(speaker=speaker, text=text))

    def answer(self, speaker: str, on_text: OnText) -> None:
        """Has the model write a turn. A model of pairs sees the last message only."""
        template, sampling = self._template, self._next_sampling()
        if not isinstance(template, ChatTemplate):
            prompt = self.messages[-1].text if self.messages else ""
            [text] = continue_texts(self._model, template, [prompt], sampling, self._notify, on_text)
        else:
            # A model that has not yet learned to end its turn goes straight on to the next speaker.
            stop_ids = [template.turn_end_id, template.end_id, *self._speaker_ids.values()]
            stream = TextStream(template.decode_message, on_text)
            prompts = [self._prompt(speaker)]
            [ids] = continue_ids(self._model, prompts, sampling, stop_ids, self._notify, stream)
            text = template.decode_message(ids)
        self.say(speaker, text.strip())

    def next_speaker(self) -> str:
        """The model's choice among those who have a token."""
        names = {id_: name for name, id_ in self._speaker_ids.items()}
        before_name = self._prompt(next(iter(self._speaker_ids)))[:-1]
        sampling = replace(self._next_sampling(), max_new_tokens=1, among=list(names))
        [[id_]] = continue_ids(self._model, [before_name], sampling, [self._template.end_id], self._notify)
        return names[id_]

    def _prompt(self, speaker: str) -> list[int]:
        template = self._template
        assert isinstance(template, ChatTemplate)
        encoded = template.encode_messages([message.text for message in self.messages])
        said = [Turn(message.speaker, ids) for message, ids in zip(self.messages, encoded, strict=True)]
        turns = template.recent([*said, Turn(speaker, [])], prompt_room(self._model, self._sampling))
        if len(turns) <= len(said) and not self._has_forgotten:
            self._notify("The context is full, so the model no longer sees the oldest turns.")
            self._has_forgotten = True
        return template.prompt(turns)

    def _next_sampling(self) -> Sampling:
        """A seed makes the whole conversation repeatable, while a second try still differs from the first."""
        seed = self._sampling.seed
        return (
            self._sampling
            if seed is None
            else replace(self._sampling, seed=(seed + next(self._draws)) % 2**63)
        )
