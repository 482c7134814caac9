"""A conversation with a model, in the template that it was trained on."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.data.chat_template import ChatTemplate, SpeakerTemplate, Turn
from lorakit.data.jinja import has_own_template
from lorakit.data.records import Prompt
from lorakit.data.rendered_template import RenderedTemplate
from lorakit.data.template import AnswerTemplate, PairTemplate, RunningTextTemplate, Template
from lorakit.data.tokens import speaker_of
from lorakit.errors import UserError
from lorakit.inference.generate import GenerationConfig, TextStream, generate, generate_texts, prompt_room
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
        RenderedTemplate(tokenizer, replace(trained.config, turns="rendered"))
        if has_own_template(tokenizer)
        else None
    )


def with_system(template: Template | None, system: str | None, name: str) -> Template:
    """The template with another system prompt than training's. An empty one means none."""
    if not template or (system and isinstance(template, ChatTemplate) and not template.has_roles):
        raise UserError(f"{name} was not trained on roles, so it takes no system prompt. Leave --system out.")
    if system is None:
        return template
    template = copy.copy(template)
    row_keys = template.config.row_keys | {"system": ""}
    template.config = replace(template.config, system=system, row_keys=row_keys)
    return template


class Dialogue:
    def __init__(self, model: Any, template: Template, sampling: GenerationConfig, notify: OnText) -> None:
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
        if isinstance(template, AnswerTemplate):
            prompt = self._question(template)
            [text] = generate_texts(self._model, template, [prompt], sampling, on_text)
        else:
            assert isinstance(template, ChatTemplate)
            # A model that has not yet learned to end its turn goes straight on to the next speaker.
            stop_ids = [template.turn_end_id, template.end_id, *self._speaker_ids.values()]
            stream = TextStream(template.decode_message, on_text)
            prompts = [self._prompt(speaker)]
            [ids] = generate(self._model, prompts, sampling, stop_ids, stream)
            text = template.decode_message(ids)
        self.say(speaker, text.strip())

    def next_speaker(self) -> str:
        """The model's choice among those who have a token."""
        names = {id_: name for name, id_ in self._speaker_ids.items()}
        before_name = self._prompt(next(iter(self._speaker_ids)))[:-1]
        sampling = replace(self._next_sampling(), max_new_tokens=1, allowed_ids=list(names))
        [[id_]] = generate(self._model, [before_name], sampling, [self._template.end_id])
        return names[id_]

    def _prompt(self, speaker: str) -> list[int]:
        template = self._template
        assert isinstance(template, ChatTemplate)
        encoded = template.encode_messages([message.text for message in self.messages])
        said = [Turn(message.speaker, ids) for message, ids in zip(self.messages, encoded, strict=True)]
        turns = template.recent([*said, Turn(speaker, [])], prompt_room(self._model, self._sampling))
        if len(turns) <= len(said):
            self._forget()
        return template.prompt(turns)

    def _question(self, template: AnswerTemplate) -> Prompt:
        """The system prompt, and the latest turns that fit."""
        said = [(message.speaker, message.text) for message in self.messages]
        system, turns = (said[:1], said[1:]) if said[0][0] == "system" else ([], said)
        turns = turns[-1:] if isinstance(template, PairTemplate) else turns
        while True:
            [ids] = template.encode_questions([template.question(system + turns)])
            if len(ids) <= prompt_room(self._model, self._sampling) or len(turns) < 3:
                return Prompt(turns[-1][1], ids)
            self._forget()
            turns = turns[2:]

    def _forget(self) -> None:
        if not self._has_forgotten:
            self._notify("The context is full, so the model no longer sees the oldest turns.")
            self._has_forgotten = True

    def _next_sampling(self) -> GenerationConfig:
        """A seed makes the whole conversation repeatable, while a second try still differs from the first."""
        seed = self._sampling.seed
        return (
            self._sampling
            if seed is None
            else replace(self._sampling, seed=(seed + next(self._draws)) % 2**63)
        )
