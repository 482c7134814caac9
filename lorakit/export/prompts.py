"""Prompts as text, and the chat template with which llama.cpp gets from messages to the ids of training.

Other programs tokenize a prompt's text, so the text here is decoded from the ids that lorakit would use.
"""

import logging
import re
from collections.abc import Callable

from lorakit.data.records import Message
from lorakit.data.template import ChatTemplate, assign
from lorakit.errors import UserError

logger = logging.getLogger(__name__)

Messages = list[tuple[str, str]]
"""Each as role and content."""
Prompter = Callable[[Messages], str]

# Placeholders, to find out what a template writes around a message. Every vocabulary can spell letters.
SYSTEM, QUESTION, ANSWER = "QzxjS", "QzxjQ", "QzxjA"
_TRIAL = "Hi, it's 42.\n" + "Is THIS <b>the</b> train? " * 20 + "No."

END_OF_DEFAULTS = "{#- The model's chat template follows. -#}"
_DEFAULT_SYSTEM = """\
{%- if messages[0]['role'] != 'system' -%}
  {%- set messages = [{'role': 'system', 'content': trained_system}] + messages -%}
{%- endif -%}
"""
_PROMPT_TEMPLATE = """\
{%- set filled = namespace(messages=[]) -%}
{%- for m in messages -%}
  {%- if m['role'] == 'user' and not (is_marked and m['content'].startswith(before) \
and m['content'].endswith(after)) -%}
    {%- set content = before + m['content'] + after -%}
    {%- set filled.messages = filled.messages + [{'role': 'user', 'content': content}] -%}
  {%- else -%}
    {%- set filled.messages = filled.messages + [m] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = filled.messages -%}
"""


def conversation(
    questions: int, system: str | None = None, asked: str = QUESTION, answer: str = ANSWER
) -> Messages:
    turns = [("user", asked), ("assistant", answer)] * questions
    return [("system", system), *turns[:-1]] if system else turns[:-1]


def prompt_text(template: ChatTemplate, messages: Messages) -> str:
    """The prompt for just these messages: the system prompt and prompt template of training are not added."""
    ids = template.prompt([Message(*message) for message in messages])
    return template.tokenizer.decode(ids, continues=True)


def apply_prompt_template(template: ChatTemplate, text: str) -> str:
    """A user's message in the prompt template of training."""
    return template.with_defaults([Message("user", text)])[-1].content


def affixes(template: ChatTemplate) -> tuple[str, str] | None:
    """What the prompt template puts before and after a message. None if it does more than that."""
    before, _, after = apply_prompt_template(template, QUESTION).partition(QUESTION)
    return (before, after) if apply_prompt_template(template, _TRIAL) == before + _TRIAL + after else None


def first_mismatch(ours: Prompter, prompt: Prompter, system: str | None) -> int | None:
    """The fewest questions with which two ways to prompt differ, on texts that neither was made from."""
    for questions in range(1, 6):
        messages = conversation(questions, system and "Be brief.\nOK?", _TRIAL, "Yes, at 9.")
        if (expected := try_prompt(prompt, messages)) and try_prompt(ours, messages) != expected:
            return questions
    return None


def try_prompt(prompt: Prompter, messages: Messages) -> str:
    """Empty if the template refuses such messages."""
    try:
        return prompt(messages)
    except UserError:
        return ""


class LlamaCppPrompts:
    """llama.cpp's tokenizer adds a start token and spaces by itself, where the GGUF file tells it to."""

    def __init__(self, template: ChatTemplate, *, is_sentencepiece: bool) -> None:
        self._template, self._tokenizer = template, template.tokenizer.pretrained
        self._start = template.tokenizer.decode([template.start_id])
        self._added = "|".join(map(re.escape, sorted(template.tokenizer.added_ids, key=len, reverse=True)))
        self._source = template.jinja
        if not self._source and self._tokenizer.chat_template:
            self._source = self._tokenizer.get_chat_template()

        messages = conversation(1)
        trained = prompt_text(template, messages)
        written = (
            self._render(self._source, messages)
            if template.config.takes_messages
            else trained.replace(" ", "")
        )
        self.adds_start = template.tokenizer.expects_start and trained.startswith(self._start)
        self.adds_space = is_sentencepiece and trained == self._spaced(written)
        """llama.cpp puts a space at the start and after every added token, or nowhere."""
        self._lacks_first_space = not self.adds_space and trained == f" {written}"

    def as_sent(self, prompt: str) -> str:
        """A prompt without what llama.cpp's tokenizer will add to it."""
        prompt = prompt.removeprefix(self._start) if self.adds_start else prompt
        return re.sub(f"(^|{self._added}) ", r"\1", prompt) if self.adds_space else prompt

    def chat_template(self) -> str | None:
        """Training's, after lines that apply its system prompt and its prompt template."""
        template = self._template
        if not (self._source and template.config.takes_messages):
            return self._source
        system, (before, after) = template.config.system, affixes(template) or ("", "")
        defaults = assign("trained_system", system) + _DEFAULT_SYSTEM if system else ""
        if before or after:
            is_marked = bool((before or after).strip())
            defaults += assign("before", before) + assign("after", after) + assign("is_marked", is_marked)
            defaults += _PROMPT_TEMPLATE
        if self._lacks_first_space:
            defaults += "{{- ' ' -}}"
        source = defaults + END_OF_DEFAULTS + self._source if defaults else self._source

        def trained(messages: Messages) -> str:
            messages = [(role, before + text + after if role == "user" else text) for role, text in messages]
            default = [("system", system)] if system and messages[0][0] != "system" else []
            return self.as_sent(prompt_text(template, default + messages))

        def served(messages: Messages) -> str:
            return self._render(source, messages).removeprefix(self._start if self.adds_start else "")

        if not first_mismatch(served, trained, None):
            return source
        logger.info(
            "The chat template in the GGUF file does not give the prompts of training, so llama.cpp's chat "
            "may answer otherwise than lorakit. Send it whole prompts, or use the Modelfile with Ollama."
        )
        return self._source

    def _spaced(self, text: str) -> str:
        parts = re.split(f"({self._added})", text)
        return "".join(f" {part}" if part and n % 2 == 0 else part for n, part in enumerate(parts))

    def _render(self, source: str | None, messages: Messages) -> str:
        messages = [{"role": role, "content": text} for role, text in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except Exception:  # A template is a program, and can fail in any way.
            return ""
