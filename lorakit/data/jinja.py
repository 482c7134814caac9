"""Our templates in Jinja. They are saved with the tokenizer, so that other programs prompt as we do."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "{#- Written by lorakit. -#}\n"
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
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
{%- set question = messages[-2] if answered else messages[-1] -%}
{%- set system = messages[0]['content'] + '\\n\\n' if messages[0]['role'] == 'system' else '' -%}
{{- (bos_token if starts else '') + system + question['content'] + separator -}}
{{- messages[-1]['content'] + eos_token if answered else '' -}}
"""


def has_own_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_MARK)


def for_pairs(separator: str, *, starts: bool) -> str:
    return _MARK + assign("starts", starts) + assign("separator", separator) + _PAIR


def for_speakers(cast: dict[str, str]) -> str:
    return _MARK + assign("cast", cast) + _NAMED


def for_roles() -> str:
    return for_speakers({})


def assign(name: str, value: bool | str | dict[str, str]) -> str:
    return f"{{%- set {name} = {_literal(value)} -%}}\n"


def _literal(value: bool | str | dict[str, str]) -> str:
    """Text stays text. Not by repr, which writes escapes such as \\u200d that llama.cpp's Jinja lacks."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(text)}" for key, text in value.items()) + "}"
    return f"'{value.translate(_ESCAPES)}'" if isinstance(value, str) else str(value)
