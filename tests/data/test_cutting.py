import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lorakit.data.cutting import blocks, split
from lorakit.data.records import Example
from lorakit.data.tally import Tally
from tests.models import target_count


def learned_ids(examples):
    return [int(id_) for example in examples for id_ in example["input_ids"][1:][example["loss_mask"][1:]]]


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(2, 12))
def test_blocks_learn_every_token_but_the_first_exactly_once(sizes, max_length):
    ids = iter(range(sum(sizes)))
    result = list(blocks(([next(ids) for _ in range(size)] for size in sizes), max_length))
    assert learned_ids(result) == list(range(1, sum(sizes)))
    assert all(len(block["input_ids"]) == max_length for block in result[:-1])
    assert all(target_count(block) for block in result)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=3), st.integers(2, 20)
)
def test_a_split_learns_each_target_once_and_counts_the_context_it_loses(turns, max_length):
    learned = np.array([flag for given, answer in turns for flag in [False] * given + [True] * answer])
    example, tally = Example(input_ids=np.arange(len(learned), dtype=np.int32), loss_mask=learned), Tally()
    pieces = list(split(example, max_length, tally))

    assert learned_ids(pieces) == learned_ids([example])
    assert all(len(piece["input_ids"]) <= max_length and target_count(piece) for piece in pieces)
    assert len({id_ for piece in pieces for id_ in piece["input_ids"]}) + tally.dropped.total() == len(
        learned
    )
    assert bool(tally.notices()) == (len(learned) > max_length)
