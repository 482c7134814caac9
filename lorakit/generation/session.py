"""What each line that is typed into a chat does."""

from collections.abc import Callable
from typing import Protocol

from lorakit.data.chat_template import SpeakerTemplate
from lorakit.data.template import Template
from lorakit.errors import UserError, did_you_mean
from lorakit.generation.dialogue import Dialogue

COMMANDS = {
    "/user": "NAME: write as this person",
    "/assistant": "NAME: have this person answer",
    "/watch": "N: let the group write N messages (default 5)",
    "/retry": "write the last answer anew",
    "/undo": "take back the last line and its answer",
    "/reset": "start a new conversation",
    "/help": "show this. An empty line asks for another answer, and // starts a message with a slash",
    "/quit": "leave",
}


class Screen(Protocol):
    def begin(self, speaker: str | None) -> None: ...
    def write(self, text: str) -> None: ...
    def end(self) -> None: ...
    def notify(self, message: str) -> None: ...


class Cast:
    """Who writes and who answers."""

    def __init__(self, template: Template, notify: Callable[[str], None]) -> None:
        people = template if isinstance(template, SpeakerTemplate) and not template.has_roles else None
        self.has_people, self.names = bool(people), people.config.speakers if people else ()
        self.user, self.assistant = (people.cast[role] if people else role for role in ("user", "assistant"))
        self._notify = notify

    def choose(self, *, user: str | None = None, assistant: str | None = None) -> None:
        """Only one who has a token can answer, but anyone can join in. Whoever is displaced swaps places."""
        if user is None and assistant is None:
            return
        if not self.has_people:
            raise UserError("This model knows a user and an assistant, not people to choose among.")
        new_user, new_assistant = self._spelled(user, self.user), self._spelled(assistant, self.assistant)
        if not new_user or (self.names and new_assistant not in self.names):
            wrong = new_assistant if new_user else new_user
            hint = did_you_mean(wrong, self.names)
            raise UserError(f"Nobody here is called {wrong!r}.{hint} There are {self.listed()}.")
        if user and new_user not in self.names:
            self._notify(f"{new_user} has no token, and is spelled out.{did_you_mean(new_user, self.names)}")
        if new_user == new_assistant and user is None:
            new_user = self.assistant
        elif new_user == new_assistant and assistant is None and self.user in self.names:
            new_assistant = self.user
        self.user, self.assistant = new_user, new_assistant

    def check_watchable(self, count: str) -> int:
        if not self.names:
            raise UserError("This model knows no people, so there is no group to watch. Write to it instead.")
        if not (count.isdecimal() and len(count) < 10 and int(count)):
            raise UserError(f"watch takes a number of messages, such as 5, not {count!r}.")
        return int(count)

    def listed(self) -> str:
        return ", ".join(self.names[:30]) + (" and more" if len(self.names) > 30 else "")

    def _spelled(self, typed: str | None, current: str) -> str:
        if typed is None or typed in self.names:
            return typed or current
        folded = " ".join(typed.casefold().split())
        return next(
            (name for name in self.names if " ".join(name.casefold().split()) == folded), typed.strip()
        )


class Session:
    def __init__(self, dialogue: Dialogue, cast: Cast, screen: Screen) -> None:
        self._dialogue, self._cast, self._screen = dialogue, cast, screen
        self._opening = len(dialogue.messages)
        self._marks: list[int] = []
        """How many messages there were before each line that can be undone."""

    def handle(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            command, _, argument = line.partition(" ")
            self._command(command, argument.strip())
        elif line or self._cast.has_people:
            self._marks.append(len(self._dialogue.messages))
            if line:
                self._dialogue.say(self._cast.user, line.removeprefix("/"))
            self._answer(self._cast.assistant)

    def _command(self, command: str, argument: str) -> None:
        messages = self._dialogue.messages
        match command:
            case "/user" | "/assistant" if not argument and self._cast.names:
                raise UserError(f"{command} takes a name. There are {self._cast.listed()}.")
            case "/user" | "/assistant":
                self._cast.choose(**{command[1:]: argument})
                self._screen.notify(f"You are {self._cast.user}, and {self._cast.assistant} answers.")
            case "/watch":
                count = self._cast.check_watchable(argument or "5")
                self._marks.append(len(messages))
                for _ in range(count):
                    self._answer(self._dialogue.next_speaker())
            case "/retry" | "/undo" if not self._marks or len(messages) == self._opening:
                self._screen.notify(f"There is nothing to {command[1:]} yet.")
            case "/retry":
                self._answer(messages.pop().speaker)
            case "/undo":
                del messages[self._marks.pop() :]
                self._screen.notify("Taken back.")
            case "/reset":
                del messages[self._opening :], self._marks[:]
                self._screen.notify("This is a new conversation.")
            case "/help":
                self._screen.notify("\n".join(f"{name:<11}{what}" for name, what in COMMANDS.items()))
            case _:
                raise UserError(
                    f"{command} is not a command.{did_you_mean(command, COMMANDS)} /help lists them."
                )

    def _answer(self, speaker: str) -> None:
        pieces: list[str] = []

        def on_text(text: str) -> None:
            pieces.append(text)
            self._screen.write(text)

        self._screen.begin(speaker if self._cast.has_people else None)
        try:
            self._dialogue.answer(speaker, on_text)
        except KeyboardInterrupt:
            self._dialogue.say(speaker, "".join(pieces).strip())  # What was shown was said.
            raise
        finally:
            self._screen.end()
