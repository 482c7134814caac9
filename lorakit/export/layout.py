"""What a template writes around the messages, found by prompting it with placeholders.

Other programs tokenize a prompt's text, so the text here is decoded from the ids that lorakit would use.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from lorakit.data.chat_template import ChatTemplate, SpeakerTemplate, Turn
from lorakit.data.records import Conversation, Message, Origin
from lorakit.data.template import AnswerTemplate, PairTemplate, Template
from lorakit.errors import UserError

Said = list[tuple[str, str]]
"""Messages, as role and text."""
Prompter = Callable[[Said], str]

# Letters, which every vocabulary can spell.
SYSTEM, QUESTION, ANSWER = "QzxjS", "QzxjQ", "QzxjA"
_TRIAL = "Hi, it's 42.\n" + "Is THIS <b>the</b> train? " * 20 + "No."


class Layout(NamedTuple):
    """The texts between the messages. SYSTEM stands where the system prompt goes."""

    before_only: str
    """Before a question that has no history."""
    end: str
    """After the last question."""
    before_first: str = ""
    before_answer: str = ""
    before_next: str = ""
    before_last: str = ""
    has_history: bool = False

    def render(self, said: Said) -> str:
        system = "".join(text for role, text in said if role == "system")
        texts = [text for role, text in said if role != "system"]
        gaps = [self.before_first, *[self.before_answer, self.before_next] * (len(texts) // 2)][:-1]
        gaps = [*gaps, self.before_last] if gaps and self.has_history else [self.before_only]
        parts = zip([*gaps, self.end], [*texts[-len(gaps) :], ""], strict=True)
        return "".join(gap.replace(SYSTEM, system) + text for gap, text in parts)


def conversation(
    questions: int, system: str | None = None, asked: str = QUESTION, answer: str = ANSWER
) -> Said:
    turns = [("user", asked), ("assistant", answer)] * questions
    return [("system", system), *turns[:-1]] if system else turns[:-1]


def prompt_text(template: Template, said: Said) -> str:
    """The prompt for just these messages: the system prompt and prompt template of training are not added."""
    if isinstance(template, ChatTemplate):
        cast = template.cast if isinstance(template, SpeakerTemplate) else {}
        said = [*(each for each in said if template.has_roles or each[0] != "system"), ("assistant", "")]
        ids = template.prompt([Turn(cast.get(r, r), template.encode_messages([text])[0]) for r, text in said])
    elif isinstance(template, AnswerTemplate):
        if isinstance(template, PairTemplate):  # It was trained on one prompt at a time.
            said = [*(each for each in said if each[0] == "system"), said[-1]]
        [ids] = template.encode_questions([Conversation([Message(*each, Origin("", 0)) for each in said])])
    else:
        [ids] = template.encode_prompts([said[-1][1]])
    return template.tokenizer.decode(ids, continues=True)


def filled(template: Template, text: str) -> str:
    """A user's message in the prompt template of training."""
    return template.question([("user", text)]).prompt if isinstance(template, AnswerTemplate) else text


def filling(template: Template) -> tuple[str, str] | None:
    """What the prompt template puts before and after a message. None if it does more than that."""
    before, _, after = filled(template, QUESTION).partition(QUESTION)
    return (before, after) if filled(template, _TRIAL) == before + _TRIAL + after else None


def find_layout(prompt: Prompter, system: str | None) -> Layout | None:
    """None if the template refuses such messages, or does not write the question out once."""
    alone, among = (_tried(prompt, conversation(questions, system)) for questions in (1, 3))
    if alone.count(QUESTION) != 1:
        return None
    before, end = alone.split(QUESTION)
    parts = re.split(f"({QUESTION}|{ANSWER})", among)
    if parts[1::2] != [text for _, text in conversation(3)]:
        return Layout(before, end)
    return Layout(before, end, parts[0], parts[2], parts[4], parts[8], has_history=True)


def misfit(ours: Prompter, prompt: Prompter, system: str | None) -> int | None:
    """The fewest questions with which two ways to prompt differ, on texts that neither was made from."""
    for questions in range(1, 6):
        said = conversation(questions, system and "Be brief.\nOK?", _TRIAL, "Yes, at 9.")
        if (expected := _tried(prompt, said)) and _tried(ours, said) != expected:
            return questions
    return None


def _tried(prompt: Prompter, said: Said) -> str:
    try:
        return prompt(said)
    except UserError:
        return ""
