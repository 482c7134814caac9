"""Training's prompts as text, and the Jinja template with which llama.cpp gets from messages to them.

Other programs tokenize a prompt's text, so the text here is decoded from the ids that lorakit would use.
"""

import logging
import re
from collections.abc import Callable, Sequence

from lorakit.data.records import Message, with_system
from lorakit.data.template import ChatTemplate, assign
from lorakit.errors import UserError
from lorakit.export.gguf_tokenizer import END_OF_DEFAULTS, SENTENCEPIECE, pre_tokenizer_name

logger = logging.getLogger(__name__)

Messages = Sequence[Message]

# Placeholders, to find out what a template writes around a message. Every vocabulary can spell letters.
SYSTEM, QUESTION, ANSWER = "QzxjS", "QzxjQ", "QzxjA"
_TRIAL = "Hi, it's 42.\n" + "Is THIS <b>the</b> train? " * 20 + "No."

_TO_CONTINUE = "{{- start + messages[-1]['content'] -}}"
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
    return with_system(([Message("user", asked), Message("assistant", answer)] * questions)[:-1], system)


def first_mismatch(
    ours: Callable[[Messages], str], trained: Callable[[Messages], str], system: bool = False
) -> int:
    """The fewest questions with which two ways to prompt differ, on texts that are new to both. Or 0."""
    for questions in range(1, 6):
        messages = conversation(questions, "Be brief.\nOK?" if system else None, _TRIAL, "Yes, at 9.")
        if trained(messages) not in ("", ours(messages)):
            return questions
    return 0


class Prompts:
    """llama.cpp's tokenizer, which Ollama shares, may add a start token and spaces by itself."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._tokenizer = template, template.tokenizer.pretrained
        self._added = "|".join(map(re.escape, sorted(template.tokenizer.added_ids, key=len, reverse=True)))
        trained, start = self.decoded(conversation(1)), template.tokenizer.decode([template.start_id])
        # Never the base's template for running text: from 0.30, Ollama may prefer it to the Modelfile's.
        self._source = assign("start", start if template.starts_with_token else "") + _TO_CONTINUE
        if template.config.takes_messages:
            self._source = template.jinja or self._tokenizer.get_chat_template()
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.rstrip:  # Phi's take in the line break after them. In llama.cpp they would not.
                self._source = re.sub(rf"(?<={re.escape(token.content)})(\s|\\n)+", "", self._source)

        written = self._render(self._source, conversation(1))
        self.added_start = start if template.tokenizer.expects_start and trained.startswith(start) else ""
        self.pre_tokenizer = pre_tokenizer_name(self._tokenizer)
        self.adds_space = self.pre_tokenizer == SENTENCEPIECE and trained == self._spaced(written)
        """llama.cpp puts a space at the start and after every added token, or nowhere."""
        self._lacks_first_space = not self.adds_space and trained == f" {written}"

        marked, trial = (
            template.with_defaults([Message("user", text)])[-1].content for text in (QUESTION, _TRIAL)
        )
        self.before, _, self.after = marked.partition(QUESTION)
        """What the prompt template puts around a user's message."""
        if trial != self.before + _TRIAL + self.after:
            self.before = self.after = ""
            logger.info(
                "The prompt template changes a message, which llama.cpp and Ollama cannot do. "
                "Send them messages as `lorakit preview` shows them."
            )

    def decoded(self, messages: Messages) -> str:
        """The prompt for just these messages. Empty if the template refuses them."""
        try:
            return self.template.tokenizer.decode(self.template.prompt(messages), continues=True)
        except UserError:
            return ""

    def to_send(self, messages: Messages) -> str:
        """That prompt, without what llama.cpp's tokenizer will add to it."""
        prompt = self.decoded(messages).removeprefix(self.added_start)
        return re.sub(f"(^|{self._added}) ", r"\1", prompt) if self.adds_space else prompt

    def gguf_template(self) -> str:
        """Training's chat template, after lines that apply its system prompt and its prompt template."""
        system, before, after = self.template.config.system, self.before, self.after
        defaults = assign("trained_system", system) + _DEFAULT_SYSTEM if system else ""
        if before or after:
            defaults += assign("before", before) + assign("after", after)
            defaults += assign("is_marked", bool((before or after).strip())) + _PROMPT_TEMPLATE
        if self._lacks_first_space:
            defaults += "{{- ' ' -}}"
        source = defaults + END_OF_DEFAULTS + self._source if defaults else self._source

        def trained(messages: Messages) -> str:
            filled = [
                Message("user", before + m.content + after) if m.role == "user" else m for m in messages
            ]
            return self.to_send(with_system(filled, system))

        if not first_mismatch(
            lambda messages: self._render(source, messages).removeprefix(self.added_start), trained
        ):
            return source
        logger.info(
            "The chat template in the GGUF file does not give the prompts of training, so llama.cpp's chat "
            "may answer otherwise than lorakit. Send it whole prompts, or use the Modelfile with Ollama."
        )
        return self._source

    def _spaced(self, text: str) -> str:
        parts = re.split(f"({self._added})", text)
        return "".join(f" {part}" if part and n % 2 == 0 else part for n, part in enumerate(parts))

    def _render(self, source: str, messages: Messages) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                turns, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except Exception:  # A template is a program, and can fail in any way.
            return ""
