"""Our templates in Jinja. They are saved with the tokenizer, so that other programs prompt as we do."""

from typing import TYPE_CHECKING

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
{%- set system = messages[0]['content'] + '\\n\\n' if messages[0]['role'] == 'system' else '' -%}
{{- (bos_token if starts else '') + system + messages[-2 if answered else -1]['content'] + separator -}}
{{- messages[-1]['content'] + eos_token if answered else '' -}}
"""


def has_own_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_MARK)


def for_pairs(separator: str, *, starts: bool) -> str:
    return _MARK + _set("starts", starts) + _set("separator", separator) + _PAIR


def for_speakers(cast: dict[str, str]) -> str:
    return _MARK + _set("cast", cast) + _NAMED


def for_roles() -> str:
    return for_speakers({})


def _set(name: str, value: object) -> str:
    """Jinja reads Python's literals, so names stay strings."""
    return f"{{%- set {name} = {value!r} -%}}\n"
