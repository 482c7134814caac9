"""A chat's loss, taken apart by who wrote each token."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from lorakit.data.chat_template import SpeakerTemplate
from lorakit.data.records import Example
from lorakit.data.template import Template

OTHERS = "(others)"


def loss_by_speaker(
    losses: Sequence[float], examples: Iterable[Example], template: Template
) -> dict[str, float] | None:
    """From each learned token's loss to each speaker's mean. Those without a token count as one."""
    if not isinstance(template, SpeakerTemplate):
        return (
            {"assistant": fmean(losses)}
            if template.config.turns == "rendered" and template.config.format == "chat"
            else None
        )
    totals, counts = defaultdict[str, float](float), Counter[str]()
    for loss, speaker in zip(losses, _speakers(examples, template), strict=True):
        totals[speaker] += loss
        counts[speaker] += 1
    return {name: totals[name] / count for name, count in counts.most_common()}


def _speakers(examples: Iterable[Example], template: SpeakerTemplate) -> Iterator[str]:
    """Who wrote each learned token. A long message goes on in the next example."""
    names = {id_: name for name, id_ in template.speaker_ids.items()}
    speaker = OTHERS
    for example in examples:
        before = None
        for id_, learned in zip(example["input_ids"].tolist(), example["loss_mask"].tolist(), strict=True):
            if id_ in names or before in (template.chat_start_id, template.turn_end_id):
                speaker = names.get(id_, OTHERS)
            if learned and before is not None:
                yield speaker
            before = id_
