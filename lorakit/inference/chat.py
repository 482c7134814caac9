"""A conversation with a model, in the template that it was trained on, and what each typed line does."""

import bisect
import copy
import itertools
import logging
from dataclasses import replace

from lorakit.console import counted, write
from lorakit.data.records import Message, Prompt
from lorakit.data.template import ChatTemplate
from lorakit.errors import UserError, did_you_mean
from lorakit.inference.constraints import OneOf
from lorakit.inference.generate import Answerer, TextStream
from lorakit.inference.request import GenerationConfig, Request
from lorakit.results import ChatMessage

logger = logging.getLogger(__name__)

_WITH_PEOPLE = {
    "/user": "NAME: write as this person",
    "/assistant": "NAME: have this person answer",
    "/watch": "N: let the group write N messages (default 5)",
    "(empty)": "get another message from the same person",
}
_COMMANDS = {
    "/retry": "write the last answer anew",
    "/undo": "take back the last line and its answer",
    "/reset": "start a new conversation",
    "/help": "show this. // starts a message with a slash",
    "/quit": "leave",
}


def with_system(template: ChatTemplate | None, system: str | None, name: str) -> ChatTemplate:
    """The template with another system prompt than training's. An empty one means none."""
    if not template or (system and template.config.has_people):
        raise UserError(f"{name} was not trained on roles, so it takes no system prompt. Leave --system out.")
    if system is None:
        return template
    template = copy.copy(template)
    row_keys = template.config.row_keys | {"system": ""}
    template.config = replace(template.config, system=system, row_keys=row_keys)
    return template


class Cast:
    """Who writes and who answers."""

    def __init__(self, template: ChatTemplate) -> None:
        self.has_people = template.config.has_people
        self.names = template.config.speakers if self.has_people else ()
        self.user, self.assistant = template.cast["user"], template.cast["assistant"]

    def __str__(self) -> str:
        listed = ", ".join(self.names[:30]) + (" and more" if len(self.names) > 30 else "")
        return f"{listed and f'Here are {listed}. '}You are {self.user}, and {self.assistant} answers."

    def choose(self, *, user: str | None = None, assistant: str | None = None) -> None:
        """Only one who has a token can answer, but anyone can join in. Whoever is displaced swaps places."""
        if user is None and assistant is None:
            return
        if not self.has_people:
            raise UserError("This model knows a user and an assistant, not people to choose among.")
        new_user, new_assistant = user or self.user, assistant or self.assistant
        if self.names and new_assistant not in self.names:
            hint = did_you_mean(new_assistant, self.names)
            raise UserError(f"Nobody here is called {new_assistant!r}.{hint} {self}")
        if user and new_user not in self.names:
            logger.info(f"{new_user} has no token, and is spelled out.{did_you_mean(new_user, self.names)}")
        if new_user == new_assistant and user is None:
            new_user = self.assistant
        elif new_user == new_assistant and assistant is None and self.user in self.names:
            new_assistant = self.user
        self.user, self.assistant = new_user, new_assistant

    def check_watchable(self, count: str) -> int:
        if not self.names:
            raise UserError("This model knows no people, so there is no group to watch. Write to it instead.")
        if not (count.isdecimal() and int(count)):
            raise UserError(f"watch takes a number of messages, such as 5, not {count!r}.")
        return int(count)


class Chat:
    def __init__(self, answerer: Answerer, cast: Cast, config: GenerationConfig) -> None:
        self._answerer, self._template, self._cast, self._config = answerer, answerer.template, cast, config
        self.turns: list[ChatMessage] = []
        self._undo: list[int] = []
        """How many turns there were before each line that can be taken back."""
        self._draws = itertools.count()
        self._has_forgotten = False

    def handle(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            command, _, argument = line.partition(" ")
            self._command(command, argument.strip())
        elif line or self._cast.has_people:
            self._undo.append(len(self.turns))
            if line:
                self.turns.append(ChatMessage(speaker=self._cast.user, text=line.removeprefix("/")))
            self._answer(self._cast.assistant)

    def _command(self, command: str, argument: str) -> None:
        turns, cast = self.turns, self._cast
        match command:
            case "/user" | "/assistant":
                cast.choose(**{command[1:]: argument})
                logger.info(cast)
            case "/watch":
                count = cast.check_watchable(argument or "5")
                self._undo.append(len(turns))
                for _ in range(count):
                    self._answer(self._next_speaker())
            case "/retry" | "/undo" if not turns:
                logger.info(f"There is nothing to {command[1:]} yet.")
            case "/retry":
                self._answer(turns.pop().speaker)
            case "/undo":
                del turns[self._undo.pop() :]
                logger.info("Taken back.")
            case "/reset":
                del turns[:], self._undo[:]
                logger.info("This is a new conversation.")
            case "/help":
                usable = (_WITH_PEOPLE if cast.has_people else {}) | _COMMANDS
                logger.info("\n".join(f"{name:<11}{what}" for name, what in usable.items()))
            case _:
                hint = did_you_mean(command, _WITH_PEOPLE | _COMMANDS)
                raise UserError(f"{command} is not a command.{hint} /help lists them.")

    def _answer(self, speaker: str) -> None:
        answerer, said = self._answerer, self.turns[-1].text if self.turns else ""
        # Indented, a message's later lines cannot pass for someone else's turn.
        label, line_break = (f"{speaker}: ", "\n  ") if self._cast.has_people else ("", "\n")
        prompt = Prompt(label or said, self._prompt(speaker))
        stream = TextStream(lambda text: write(text.replace("\n", line_break)))
        request = answerer.request(prompt, self._next_config())
        request.stop_ids = self._template.turn_stop_ids
        request.on_tokens = lambda request: stream.show(answerer.reply(prompt, request).text)
        write(label)
        try:
            next(answerer.engine.run([request]))
        finally:  # After Ctrl-C too, what was shown was said.
            self.turns.append(ChatMessage(speaker=speaker, text=stream.shown.strip()))
            write("\n")
        if request.finish_reason == "length":
            logger.info(f"That was cut after {counted(len(request.ids), 'token')}. See max_new_tokens.")

    def _next_speaker(self) -> str:
        """The model's choice among those who have a token."""
        names, end = {id_: name for name, id_ in self._template.speaker_ids.items()}, self._template.end_id
        before_name = self._prompt(next(iter(names.values())))[:-1]
        request = Request(before_name, self._next_config(), [end], OneOf([id_, end] for id_ in names))
        return names[next(self._answerer.engine.run([request])).ids[0]]

    def _prompt(self, speaker: str) -> list[int]:
        """The system prompt and the latest turns that fit. With roles, the user speaks first."""
        turns, room = self.turns, self._answerer.prompt_room(self._config)
        starts = [n for n, turn in enumerate(turns) if self._cast.has_people or turn.speaker == "user"] or [0]

        def prompt_from(start: int) -> list[int]:
            messages = [Message(turn.speaker, turn.text) for turn in turns[start:]]
            return self._template.prompt(self._template.with_defaults(messages), role=speaker)

        dropped = bisect.bisect(starts[:-1], False, key=lambda start: len(prompt_from(start)) <= room)
        if dropped and not self._has_forgotten:
            logger.info("The context is full, so the model no longer sees the oldest turns.")
            self._has_forgotten = True
        return self._answerer.fitted([Prompt("", prompt_from(starts[dropped]))], self._config)[0].ids

    def _next_config(self) -> GenerationConfig:
        """A seed makes the whole conversation repeatable, while a second try still differs from the first."""
        if (seed := self._config.seed) is None:
            return self._config
        return replace(self._config, seed=(seed + next(self._draws)) % 2**63)
