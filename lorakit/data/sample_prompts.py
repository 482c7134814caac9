"""Prompts from the data, with which to compare the model before and after training."""

from lorakit.data.example import Example
from lorakit.data.store import Examples
from lorakit.data.template import Template

CANDIDATES = 50
SHORT_CHARACTERS = 200
OPENING_WORDS = 5


def sample_prompts(examples: Examples, template: Template) -> list[str]:
    """Two different prompts, from across the examples, and short ones if there are any."""
    spread = range(0, len(examples), max(1, len(examples) // CANDIDATES))
    prompts = dict.fromkeys(_prompt(examples[index], template) for index in spread)
    usable = [prompt for prompt in prompts if prompt.strip() and "\ufffd" not in prompt]
    short = [prompt for prompt in usable if len(prompt) <= SHORT_CHARACTERS]
    return [short[0], short[len(short) // 2]] if len(short) > 1 else sorted(usable, key=len)[:2]


def _prompt(example: Example, template: Template) -> str:
    codec, layout = template.codec, template.layout
    ids = example.ids[: example.learned.argmax()] if layout.format == "pairs" else example.ids
    text = codec.decode(ids[(ids != codec.start_id) & (ids != codec.end_id)])
    if layout.format == "pairs":
        # The later pieces of a split pair have no prompt.
        return text.removesuffix(layout.separator) if text.endswith(layout.separator) else ""
    lines = [line for line in text.split("\n") if line.strip()] or [""]
    starts_mid_line = len(lines) > 1 and example.ids[0] != codec.start_id
    words = (max(lines[1:], key=len) if starts_mid_line else lines[0]).strip().split(" ")
    count = min(OPENING_WORDS, max(1, len(words) // 2))
    while count < len(words) and _ends_inside(" ".join(words[:count]), layout.tokens):
        count += 1
    return " ".join(words[:count]) if len(words) > 1 else words[0][:20]


def _ends_inside(text: str, tokens: tuple[str, ...]) -> bool:
    """Whether the text breaks off in an added token with a space, such as <Lady Capulet>."""
    return any(
        text.endswith(token[:i]) for token in tokens for i, char in enumerate(token) if i and char == " "
    )
