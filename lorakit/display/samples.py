"""A model's answers to fixed prompts, in the terminal."""

from collections.abc import Mapping

from lorakit.display.console import facts, notice


def show_samples(samples: Mapping[str, str]) -> None:
    for prompt, text in samples.items():
        notice(f"  {_one_line(prompt)} » {_one_line(text)}")


def show_before_and_after(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    for prompt, text in after.items():
        notice("")
        earlier = [("before", _one_line(before[prompt]))] if prompt in before else []
        facts([("prompt", _one_line(prompt)), *earlier, ("after", _one_line(text))])


def _one_line(text: str) -> str:
    return text.strip(" ").replace("\n", " ↵ ")
