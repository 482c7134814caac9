"""The layout as a Jinja chat template, which is saved with the tokenizer for other code to use."""

from typing import TYPE_CHECKING

from lorakit.data.template import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "{#- Written by lorakit. -#}\n"
_NAMED = """\
{{- bos_token or eos_token -}}
{%- for message in messages -%}
  {{- '<' + cast.get(message['role'], message['role']) + '> ' + message['content'] + eos_token -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<' + (speaker or cast.get('assistant', 'assistant')) + '>' -}}
{%- endif -%}
"""
_PAIR = """\
{%- set answered = messages[-1]['role'] == 'assistant' -%}
{{- (bos_token if starts else '') + messages[-2 if answered else -1]['content'] + separator -}}
{{- messages[-1]['content'] + eos_token if answered else '' -}}
"""


def has_own_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_MARK)


def chat_template(layout: Layout, *, expects_start: bool) -> str | None:
    """None where the tokenizer's own should stay. Jinja reads Python's literals, so names stay strings."""
    if layout.format == "pairs":
        return _MARK + _set("starts", expects_start) + _set("separator", layout.separator) + _PAIR
    if layout.format != "chat" or layout.turns == "model":
        return None
    cast = {role: name for role, name in layout.cast.items() if role not in layout.speakers}
    return _MARK + _set("cast", cast) + _NAMED


def _set(name: str, value: object) -> str:
    return f"{{%- set {name} = {value!r} -%}}\n"
