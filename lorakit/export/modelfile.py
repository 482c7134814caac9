"""An Ollama Modelfile that prompts a model as it was trained."""

from lorakit.data.chat_template import ChatTemplate, SpeakerTemplate
from lorakit.data.template import Template
from lorakit.data.tokens import speaker_token

MODELFILE = "Modelfile"


def modelfile(gguf_name: str, template: Template, context: int) -> str:
    stops = [template.tokenizer.decode([id_]) for id_ in dict.fromkeys(template.stop_ids)]
    lines = [
        f"FROM ./{gguf_name}",
        f'TEMPLATE """{_go_template(template)}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        f"PARAMETER num_ctx {context}",
        # Ollama's defaults suit large chat models. These are those of `lorakit generate`.
        "PARAMETER repeat_penalty 1",
        "PARAMETER temperature 0.8",
        "PARAMETER top_p 0.95",
        f"PARAMETER num_predict {min(256, context // 2)}",
    ]
    return "\n".join(lines) + "\n"


def _go_template(template: Template) -> str:
    start, end = (template.tokenizer.decode([id_]) for id_ in (template.start_id, template.end_id))
    if not isinstance(template, ChatTemplate):
        # Ollama hands over the whole session, but these models were trained on one prompt at a time.
        return (
            _text(start if template.starts_with_token else "")
            + '{{ $last := "" }}{{ range .Messages }}{{ $last = .Content }}{{ end }}{{ $last }}'
            + _text(template.config.separator if template.takes_messages else "")
        )
    cast = template.cast if isinstance(template, SpeakerTemplate) else {}
    user, assistant = (_text(speaker_token(cast.get(role, role))) for role in ("user", "assistant"))
    return (
        _text(start)
        + '{{ range .Messages }}{{ if eq .Role "assistant" }}'
        + assistant
        + '{{ else if eq .Role "user" }}'
        + user
        + "{{ else }}<{{ .Role }}>{{ end }}"
        # A reply comes back with the space that the model wrote before it.
        + '{{ if and .Content (ne (slice .Content 0 1) " ") }} {{ end }}{{ .Content }}'
        + _text(end)
        + "{{ end }}"
        + assistant
    )


def _text(text: str) -> str:
    """As a Go string, so that a name can end neither the template nor the Modelfile's quotes."""
    plain = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return '{{ "' + "".join(plain) + '" }}' if text else ""
