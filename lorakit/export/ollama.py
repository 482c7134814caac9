"""An Ollama Modelfile that prompts a model as it was trained. Its template is in Go's template language."""

import logging
import re
from functools import partial
from typing import NamedTuple

from lorakit.data.answers import AnswerConfig
from lorakit.export.prompts import ANSWER, QUESTION, SYSTEM, Messages, Prompts, conversation, first_mismatch

logger = logging.getLogger(__name__)

MAX_CONTEXT = 8192
"""Ollama sets aside memory for all of it."""
MODELFILE = "Modelfile"
_LAST = (
    "{{ $last := 0 }}{{ range $i, $_ := .Messages }}"
    '{{ if ne .Role "system" }}{{ $last = $i }}{{ end }}{{ end }}'
)
_UNSPACED = (
    '{{ if and .Content (eq (slice .Content 0 1) " ") }}'
    "{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}"
)


class Layout(NamedTuple):
    """What a chat template writes between the messages. SYSTEM stands where the system prompt goes."""

    before_only: str
    """Before a question that has no history."""
    end: str
    """After the last question."""
    before_first: str = ""
    before_answer: str = ""
    before_next: str = ""
    before_last: str = ""
    has_history: bool = False

    def render(self, messages: Messages) -> str:
        system = "".join(message.content for message in messages if message.role == "system")
        texts = [message.content for message in messages if message.role != "system"]
        gaps = [self.before_only]
        if self.has_history and len(texts) > 1:
            gaps = [self.before_first, *[self.before_answer, self.before_next] * (len(texts) // 2)]
            gaps[-1] = self.before_last
        parts = zip([*gaps, self.end], [*texts[-len(gaps) :], ""], strict=True)
        return "".join(gap.replace(SYSTEM, system) + text for gap, text in parts)


def find_layout(prompts: Prompts, system: str | None) -> Layout | None:
    """None if the template refuses such messages, or does not write the question out once."""
    alone, with_history = (prompts.to_send(conversation(questions, system)) for questions in (1, 3))
    if alone.count(QUESTION) != 1:
        return None
    before, end = alone.split(QUESTION)
    parts = re.split(f"({QUESTION}|{ANSWER})", with_history)
    if parts[1::2] != [message.content for message in conversation(3)]:
        return Layout(before, end)
    return Layout(before, end, parts[0], parts[2], parts[4], parts[8], has_history=True)


def modelfile(head: str, prompts: Prompts, answers: AnswerConfig, context: int) -> str | None:
    """`head` names the weights. None if no template can be made."""
    template, plain = prompts.template, find_layout(prompts, None)
    if not plain or (mismatch := first_mismatch(plain.render, prompts.to_send)) == 1:
        logger.info("There is no Modelfile: the chat template alters messages in a way that Ollama's cannot.")
        return None
    with_system = find_layout(prompts, SYSTEM) or plain
    if mismatch or first_mismatch(with_system.render, prompts.to_send, system=True):
        logger.info(
            "Ollama's templates cannot lay out a system prompt or earlier turns as this model's does. "
            "For those, serve the GGUF file with llama-server."
        )
    system = template.config.system or ""
    # SYSTEM has no escapes, so a text that it cannot hold goes into the template.
    is_plain = '"""' not in system and system.replace("\n", "").isprintable()
    lines = [
        f"{{{{ $system := {'.System' if is_plain else f'or .System {_string(system)}'} }}}}",
        _LAST,
        *_messages(prompts, plain, with_system),
    ]
    go_template = "\n".join("{{-" + line.removeprefix("{{") for line in lines if line)
    stops = [template.tokenizer.decode([id_]) for id_ in dict.fromkeys(template.stop_ids)]
    lines = [
        head,
        f'TEMPLATE """{go_template}"""',
        *([f'SYSTEM """{system}"""'] if system and is_plain else []),
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        f"PARAMETER num_ctx {context}",
        # Ollama's defaults suit large chat models. These are those of `lorakit generate`.
        "PARAMETER repeat_penalty 1",
        "PARAMETER top_k 0",
        *(f"PARAMETER {key} {value}" for key, value in answers.sampling.items()),
        f"PARAMETER num_predict {answers.max_tokens if answers.is_found else min(256, context // 2)}",
    ]
    return "\n".join(lines) + "\n"


def _messages(prompts: Prompts, plain: Layout, with_system: Layout) -> list[str]:
    """`Layout.render` in Go, for either layout."""

    def gap(name: str) -> str:
        return _either("$system", _text(getattr(with_system, name)), _text(getattr(plain, name)))

    question = _question(prompts, plain)
    loop, if_last = "{{ range $i, $_ := .Messages }}", partial(_either, "eq $i $last")
    if not plain.has_history:
        return [loop, if_last(gap("before_only") + question + gap("end"), ""), "{{ end }}"]
    # A reply comes back with the space that the model wrote before it.
    is_spaced = f" {ANSWER}" in prompts.decoded(conversation(2))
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


def _question(prompts: Prompts, plain: Layout) -> str:
    """The message in the prompt template, unless it was typed in that form."""
    # From a whole prompt, as a chat template may trim the message.
    whole = prompts.to_send(conversation(1, asked=prompts.before + QUESTION + prompts.after))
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
    plain = (char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}" for char in text)
    return '"' + "".join(plain).replace("\\U0000000a", "\\n") + '"'
