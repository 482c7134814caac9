"""From conversations to examples that fit max_length, without losing a token that is to be learned.

Text is cut anywhere. Neighbouring pieces overlap by one token: nothing predicts an example's first token, so
it has to be the one that the piece before predicted last. Conversations are cut between messages first.
"""

import bisect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from lorakit.data.records import Conversation, Example, Message, Stats, drops, sides
from lorakit.data.split import Grouped, digest, text_group
from lorakit.data.template import ChatTemplate, PlainTemplate
from lorakit.data.tokenizer import batched
from lorakit.errors import UserError
from lorakit.recipe import PREFERENCE_OBJECTIVES

_LOST_CONTEXT = "messages (context beyond max_length)"


def examples_of(
    conversations: Iterable[Conversation],
    template: ChatTemplate,
    objective: str,
    max_length: int,
    stats: Stats,
) -> Iterator[Grouped]:
    """Each with its group, which is held out whole or not at all. `truncate` cuts what is still too long."""
    if objective in PREFERENCE_OBJECTIVES:
        return of_preferences(conversations, template, max_length, stats)
    if isinstance(template, PlainTemplate) and template.config.format == "text":
        return of_running_text(conversations, template, max_length, stats)
    return (of_people if template.config.has_people else of_rows)(conversations, template, max_length, stats)


def of_rows(
    conversations: Iterable[Conversation], template: ChatTemplate, max_length: int, stats: Stats
) -> Iterator[Grouped]:
    """One for each line, pair or conversation with roles. A long conversation is cut before questions."""
    # A rendered text's offsets take memory, so those batches are smaller.
    weight = 4 if template.config.turns == "rendered" else 1
    for batch in batched(conversations, lambda conversation: conversation.contents * weight):
        template.tokenizer.count_look_alikes([text for row in batch for text in row.contents], stats)
        for conversation, example in zip(batch, template.encode(batch, stats), strict=True):
            group = text_group(conversation)
            if len(example["input_ids"]) <= max_length or len(conversation.messages) < 3:
                yield example, group
            else:
                pieces = _between_exchanges(conversation, template, max_length, stats)
                yield from ((piece, group) for piece in template.encode(pieces))


def of_running_text(
    texts: Iterable[Conversation], template: PlainTemplate, max_length: int, stats: Stats
) -> Iterator[Grouped]:
    """`<start> text <end> text <end> ...` for each source, in blocks."""
    tokenizer = template.tokenizer

    def batches(contents: Iterable[str]) -> Iterator[list[str]]:
        for batch in batched(contents):
            tokenizer.count_look_alikes(batch, stats)
            yield batch

    def encoded(contents: Iterable[str], is_one_text: bool) -> Iterator[list[int]]:
        if is_one_text:
            for ids in _one_ahead(tokenizer.encode_pieces, batches(tokenizer.pieces(contents, stats))):
                yield from ids
            yield [template.end_id]
            return
        for batch in batches(contents):
            rows = tokenizer.encode(list(map(template.without_end, batch)))
            yield from ([*ids, template.end_id] for ids in rows)

    for (_, in_stretches), own in itertools.groupby(
        texts, lambda text: (text.origin.source, text.is_stretch)
    ):
        stream = encoded((text.messages[0].content for text in own), in_stretches)
        stream = itertools.chain([template.started(next(stream))], stream)
        yield from ((block, digest(block["input_ids"].tobytes())) for block in blocks(stream, max_length))


def _one_ahead(
    encode: Callable[[list[str]], list[list[int]]], batches: Iterable[list[str]]
) -> Iterator[list[list[int]]]:
    """The tokenizer needs no interpreter, so it works on the next batch while this one is cut and written."""
    with ThreadPoolExecutor(1) as pool:
        waiting = None
        for batch in batches:
            done, waiting = waiting, pool.submit(encode, batch)
            if done:
                yield done.result()
        if waiting:
            yield waiting.result()


def of_people(
    conversations: Iterable[Conversation], template: ChatTemplate, max_length: int, stats: Stats
) -> Iterator[Grouped]:
    """A message has the same ids wherever it stands, so each is encoded once, and the windows are joined."""
    conversations, ahead = itertools.tee(conversations)
    alone = (Conversation([message]) for conversation in ahead for message in conversation.messages)
    encoded = (
        turn for batch in batched(alone, lambda turn: turn.contents) for turn in template.encode(batch)
    )
    for conversation in conversations:
        turns = list(itertools.islice(encoded, len(conversation.messages)))
        for example in _between_turns(turns, max_length, stats):
            yield example, digest(example["input_ids"].tobytes())


def of_preferences(
    conversations: Iterable[Conversation], template: ChatTemplate, max_length: int, stats: Stats
) -> Iterator[Grouped]:
    """Each with its `rejected` side. Nothing is cut: what makes an answer the better one may lie anywhere."""
    dropped, kept, too_long, source = Counter[str](), 0, [], ""

    def both_sides() -> Iterator[Conversation]:
        nonlocal source
        for conversation in conversations:
            source = conversation.origin.source
            if conversation.rejected:
                yield from (conversation, Conversation(conversation.rejected, conversation.tools))
            else:
                dropped["rows without a rejected answer (train.objective: sft would use them)"] += 1

    encoded = of_rows(both_sides(), template, sys.maxsize, stats)
    for (example, group), (rejected, _) in zip(encoded, encoded, strict=True):
        example["rejected"] = rejected
        if np.array_equal(example["input_ids"], rejected["input_ids"]):
            dropped["rows whose two answers are the same"] += 1
        elif (length := max(len(side["input_ids"]) for side in sides(example))) > max_length:
            too_long.append(length)
        else:
            kept += 1
            yield example, group
    if too_long:
        dropped[f"rows beyond max_length (the longest has {max(too_long):,} tokens)"] = len(too_long)
    if source and not kept:
        advice = "A row needs two different answers, chosen and rejected, that fit data.max_length."
        raise UserError(f"{source}: no row is left for dpo. {' '.join(drops(dropped))} {advice}")
    stats.dropped.update(dropped)


def windows(trained: Sequence[int], fits: Callable[[int, int], bool], context: int = 0) -> list[range]:
    """Stretches of a conversation's parts, with each `trained` part in one, and as much before it as fits.

    `fits` takes the first and the last part. So many parts of `context` stay even if they do not fit.
    """
    found, earliest, place = [], 0, 0
    while place < len(trained):
        last = trained[place]
        first = max(earliest, last - context)
        first -= _most(first - earliest, lambda more, first=first, last=last: fits(first - more, last))
        place += _most(
            len(trained) - place - 1,
            lambda more, first=first, place=place: fits(first, trained[place + more]),
        )
        earliest, place = trained[place] + 1, place + 1
        found.append(range(first, earliest))
    return found


def _most(limit: int, holds: Callable[..., bool]) -> int:
    """The largest count up to `limit` that holds, or 0. Doubling first, no try is much larger than that."""
    low = 0
    while (high := 2 * low + 1) <= limit and holds(high):
        low = high
    return low + bisect.bisect_left(
        range(low + 1, min(high, limit + 1)), True, key=lambda count: not holds(count)
    )


def _between_exchanges(
    conversation: Conversation, template: ChatTemplate, max_length: int, stats: Stats
) -> list[Conversation]:
    """Every piece has the system prompt and the tools."""
    system = list(itertools.takewhile(lambda message: message.role == "system", conversation.messages))
    exchanges: list[list[Message]] = []
    for message in conversation.messages[len(system) :]:
        if not exchanges or (message.role == "user" and exchanges[-1][-1].role == "assistant"):
            exchanges.append([])
        exchanges[-1].append(message)

    def piece(first: int, last: int) -> Conversation:
        return conversation._replace(messages=[*system, *itertools.chain(*exchanges[first : last + 1])])

    answered = [place for place, exchange in enumerate(exchanges) if any(m.train for m in exchange)]
    spans = windows(answered, lambda first, last: template.length(piece(first, last)) <= max_length)
    kept = sum(len(exchanges[place]) for span in spans for place in span)
    stats.dropped[_LOST_CONTEXT] += sum(map(len, exchanges)) - kept
    what = f"Conversations that were cut between turns to fit max_length ({max_length:,} tokens)"
    stats.counted[what] += len(spans) > 1
    return [piece(span[0], span[-1]) for span in spans]


def _between_turns(turns: Sequence[Example], max_length: int, stats: Stats) -> Iterator[Example]:
    """Each turn comes with a start token, and a window keeps the first."""
    ends = [0, *itertools.accumulate(len(turn["input_ids"]) - 1 for turn in turns)]
    trained = [place for place, turn in enumerate(turns) if turn["loss_mask"][-1]]
    spans = windows(trained, lambda first, last: ends[last + 1] - ends[first] < max_length, context=1)
    answered = trained[-1] + 1 if trained else 0
    stats.dropped[_LOST_CONTEXT] += answered - sum(map(len, spans))
    stats.dropped["messages (context that nothing learned follows)"] += len(turns) - answered
    for first, *others in (turns[span.start : span.stop] for span in spans):
        yield Example(
            input_ids=np.concatenate([first["input_ids"], *(turn["input_ids"][1:] for turn in others)]),
            loss_mask=np.concatenate([first["loss_mask"], *(turn["loss_mask"][1:] for turn in others)]),
        )


def blocks(stream: Iterable[list[int]], max_length: int) -> Iterator[Example]:
    """Running text as blocks, in which every token after the very first is learned exactly once."""
    rest = np.empty(0, np.int32)
    for ids in stream:
        rest = np.concatenate([rest, np.array(ids, np.int32)])
        while len(rest) >= max_length:
            yield _trained_from(1, rest[:max_length])
            rest = rest[max_length - 1 :]
    if len(rest) > 1:
        yield _trained_from(1, rest)


def truncate(example: Example, max_length: int, stats: Stats, *, repeats_prompt: bool) -> Iterable[Example]:
    """The example, in pieces if it is still too long. Every piece has a token to learn."""
    if len(example["input_ids"]) <= max_length:
        return [example]
    stats.counted[f"Examples that were split or cut to fit max_length ({max_length:,} tokens)"] += 1
    return (_after_the_prompt if repeats_prompt else _one_after_another)(example, max_length, stats)


def _one_after_another(example: Example, max_length: int, stats: Stats) -> Iterator[Example]:
    ids, loss_mask = example["input_ids"], example["loss_mask"]
    done, targets = 1, np.flatnonzero(loss_mask)
    while (index := int(np.searchsorted(targets, done))) < len(targets):
        first = int(targets[index])
        # Context gets what room the rest leaves, and at least half. Its end matters most.
        room = max(max_length // 2, max_length - (len(ids) - first))
        start = max(done - 1, first - room)
        stats.dropped["prompt tokens beyond max_length"] += max(0, start - (done if done > 1 else 0))
        done = start + max_length
        piece = Example(input_ids=ids[start:done], loss_mask=loss_mask[start:done].copy())
        piece["loss_mask"][0] = False
        yield piece


def _after_the_prompt(example: Example, max_length: int, stats: Stats) -> Iterator[Example]:
    """Every piece begins with what led to its answer: the system prompt and the question."""
    ids, loss_mask = example["input_ids"], example["loss_mask"]
    edges = np.flatnonzero(np.diff(loss_mask, prepend=False, append=False)).tolist()
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        # A prompt gets the room that its answer leaves, or three quarters. Its middle matters least.
        kept = min(start, max(max_length * 3 // 4, max_length - (end - start)))
        stats.dropped["prompt tokens beyond max_length"] += start - kept
        prompt = np.concatenate([ids[: kept // 2], ids[start - (kept - kept // 2) : start]])
        room, done = max_length - kept, start
        while done < end:
            # A later piece repeats a little, unlearned, or it would teach to begin in mid-sentence.
            first = max(start, done - min(room - 1, -(-room // 4)))
            last = min(end, first + room)
            yield _trained_from(kept + done - first, np.concatenate([prompt, ids[first:last]]))
            done = last


def _trained_from(first: int, ids: NDArray[np.integer]) -> Example:
    return Example(input_ids=ids, loss_mask=np.arange(len(ids)) >= first)
