"""An Ollama Modelfile that prompts a model as it was trained. Its template is in Go's template language."""

from collections.abc import Callable
from functools import partial

from lorakit.data.template import Template
from lorakit.export.layout import (
    ANSWER,
    QUESTION,
    SYSTEM,
    Layout,
    Prompter,
    conversation,
    filled,
    filling,
    find_layout,
    misfit,
    prompt_text,
)

MODELFILE = "Modelfile"
_LAST = (
    "{{ $last := 0 }}{{ range $i, $_ := .Messages }}"
    '{{ if ne .Role "system" }}{{ $last = $i }}{{ end }}{{ end }}'
)
_UNSPACED = (
    '{{ if and .Content (eq (slice .Content 0 1) " ") }}'
    "{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}"
)


def modelfile(
    weights: str,
    template: Template,
    context: int,
    notify: Callable[[str], None],
    spell: Callable[[str], str] = str,
) -> str | None:
    """None if no template can be made. `spell` takes from a prompt what Ollama's tokenizer will add to it."""

    def prompt(said: list[tuple[str, str]]) -> str:
        return spell(prompt_text(template, said))

    if not (plain := find_layout(prompt, None)):
        notify("There is no Modelfile: the chat template alters messages in a way that Ollama's cannot.")
        return None
    with_system = find_layout(prompt, SYSTEM) or plain
    if wrong := misfit(plain.render, prompt, None) or misfit(with_system.render, prompt, SYSTEM):
        notify(
            "The Modelfile's template could not be made to match the trained one"
            f"{' after the first question' if wrong > 1 else ''}. Check its TEMPLATE before you use Ollama."
        )
    system = template.config.system or ""
    # SYSTEM has no escapes, so a text that it cannot hold goes into the template.
    is_plain = '"""' not in system and system.replace("\n", "").isprintable()
    lines = [
        f"{{{{ $system := {'.System' if is_plain else f'or .System {_string(system)}'} }}}}",
        _LAST,
        *_messages(template, plain, with_system, _question(template, prompt, plain)),
    ]
    go_template = "\n".join("{{-" + line.removeprefix("{{") for line in lines if line)
    stops = [template.tokenizer.decode([id_]) for id_ in dict.fromkeys(template.stop_ids)]
    lines = [
        f"FROM {weights}",
        f'TEMPLATE """{go_template}"""',
        *([f'SYSTEM """{system}"""'] if system and is_plain else []),
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        f"PARAMETER num_ctx {context}",
        # Ollama's defaults suit large chat models. These are those of `lorakit generate`.
        "PARAMETER repeat_penalty 1",
        "PARAMETER temperature 0.8",
        "PARAMETER top_p 0.95",
        f"PARAMETER num_predict {min(256, context // 2)}",
    ]
    return "\n".join(lines) + "\n"


def _messages(template: Template, plain: Layout, with_system: Layout, question: str) -> list[str]:
    """`Layout.render` in Go, for either layout."""

    def gap(name: str) -> str:
        return _either("$system", _text(getattr(with_system, name)), _text(getattr(plain, name)))

    loop, if_last = "{{ range $i, $_ := .Messages }}", partial(_either, "eq $i $last")
    if not plain.has_history:
        return [loop, if_last(gap("before_only") + question + gap("end"), ""), "{{ end }}"]
    # A reply comes back with the space that the model wrote before it.
    is_spaced = f" {ANSWER}" in prompt_text(template, conversation(2))
    return [
        "{{ $begun := false }}" + loop,
        '{{ if eq .Role "assistant" }}',
        # When the context is full, Ollama may drop a question and keep its answer.
        _either("$begun", gap("before_answer") + (_UNSPACED if is_spaced else "{{ .Content }}"), ""),
        '{{ else if ne .Role "system" }}',
        _either("$begun", if_last(gap("before_last"), gap("before_next")), ""),
        _either("not $begun", if_last(gap("before_only"), gap("before_first")), ""),
        question,
        if_last(gap("end"), ""),
        "{{ $begun = true }}{{ end }}{{ end }}",
    ]


def _question(template: Template, prompt: Prompter, plain: Layout) -> str:
    """The message in the prompt template, unless it was typed in that form."""
    if not any(filling(template) or ()):
        return "{{ .Content }}"
    # From a whole prompt, as a chat template may trim the message.
    whole = prompt([("user", filled(template, QUESTION))])
    before, _, after = whole.removeprefix(plain.before_only).removesuffix(plain.end).partition(QUESTION)
    wrapped = _text(before) + "{{ .Content }}" + _text(after)
    if not (before or after).strip():
        return wrapped
    start, end = len(before.encode()), len(after.encode())
    # Go's templates cannot subtract, but a slice's length can.
    is_filled = (
        f"and (ge (len .Content) {start + end}) (eq (slice .Content 0 {start}) {_string(before)}) "
        f"(eq (slice .Content (len (slice .Content {end}))) {_string(after)})"
    )
    return _either(is_filled, "{{ .Content }}", wrapped)


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _text(text: str) -> str:
    return "{{ $system }}".join(part and "{{ " + _string(part) + " }}" for part in text.split(SYSTEM))


def _string(text: str) -> str:
    """A Go string that can end neither the template nor the Modelfile's quotes."""
    plain = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text)
    return '"' + "".join(plain).replace("\\U0000000a", "\\n") + '"'
