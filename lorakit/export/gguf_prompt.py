"""The settings with which llama.cpp gets from messages to the ids of training."""

import re
from collections.abc import Callable
from functools import partial

from lorakit.data.template import Template
from lorakit.export.layout import Said, conversation, filling, misfit, prompt_text

END_OF_DEFAULTS = "{#- The model's chat template follows. -#}"
_SYSTEM = """\
{%- if messages[0]['role'] != 'system' -%}
  {%- set messages = [{'role': 'system', 'content': trained_system}] + messages -%}
{%- endif -%}
"""
_FILLING = """\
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


class Prompting:
    def __init__(self, template: Template, *, is_sentencepiece: bool) -> None:
        self._template, self._tokenizer = template, template.tokenizer.pretrained
        self._start = template.tokenizer.decode([template.start_id])
        self._added = "|".join(map(re.escape, sorted(template.tokenizer.added_ids, key=len, reverse=True)))
        self._own = template.jinja() or (
            self._tokenizer.chat_template and self._tokenizer.get_chat_template()
        )

        said = conversation(1)
        trained = prompt_text(template, said)
        written = self._rendered(self._own, said) if template.takes_messages else trained.replace(" ", "")
        self.adds_start = template.tokenizer.expects_start and trained.startswith(self._start)
        self.adds_space = is_sentencepiece and trained == self._spaced(written)
        """llama.cpp puts a space at the start and after every added token, or nowhere."""
        self._lead = " " if not self.adds_space and trained == f" {written}" else ""

    def spell(self, prompt: str) -> str:
        """A prompt without what llama.cpp's tokenizer will add to it."""
        prompt = prompt.removeprefix(self._start) if self.adds_start else prompt
        return re.sub(f"(^|{self._added}) ", r"\1", prompt) if self.adds_space else prompt

    def chat_template(self, notify: Callable[[str], None]) -> str | None:
        """The tokenizer's, after lines that apply the system prompt and the prompt template of training."""
        template = self._template
        if not (self._own and template.takes_messages):
            return self._own
        system, (before, after) = template.config.system, filling(template) or ("", "")
        defaults = _set(trained_system=system) + _SYSTEM if system else ""
        if before or after:
            defaults += _set(before=before, after=after, is_marked=(before or after).strip()[:1]) + _FILLING
        defaults += "{{- ' ' -}}" * len(self._lead)
        source = defaults + END_OF_DEFAULTS + self._own if defaults else self._own

        def trained(said: Said) -> str:
            said = [(role, before + text + after if role == "user" else text) for role, text in said]
            default = [("system", system)] if system and said[0][0] != "system" else []
            return self.spell(prompt_text(template, default + said))

        def served(source: str, said: Said) -> str:
            return self._rendered(source, said).removeprefix(self._start if self.adds_start else "")

        if not misfit(partial(served, source), trained, None):
            return source
        notify(
            "The chat template in the GGUF file does not give the prompts of training, so llama.cpp's chat "
            "may answer otherwise than lorakit. Send it whole prompts, or use the Modelfile with Ollama."
        )
        return self._own

    def _spaced(self, text: str) -> str:
        parts = re.split(f"({self._added})", text)
        return "".join(f" {part}" if part and n % 2 == 0 else part for n, part in enumerate(parts))

    def _rendered(self, source: str | None, said: Said) -> str:
        messages = [{"role": role, "content": text} for role, text in said]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except Exception:  # A template is a program, and can fail in any way.
            return ""


def _set(**texts: str) -> str:
    """With no more escapes than llama.cpp's Jinja knows."""
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
    return "".join(f"{{%- set {name} = '{text.translate(escapes)}' -%}}\n" for name, text in texts.items())
