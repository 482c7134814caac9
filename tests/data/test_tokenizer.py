import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lorakit.data import tokenizer as module
from lorakit.data.records import Stats
from lorakit.data.tokenizer import SafeTokenizer, add_tokens
from tests.export.bases import gemma

NAMES = ["<Lady Capulet>", "<José>", "<😀>"]
WORDS = [*NAMES, "hello", " world", " ", "  ", "\n", "\n\n", "'s", ".", "é", "日本", "12"]


@pytest.fixture(scope="module")
def named(tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    add_tokens(tokenizer, NAMES)
    return tokenizer, SafeTokenizer(tokenizer, NAMES)


@given(st.lists(st.sampled_from(WORDS), min_size=60, max_size=200).map("".join), st.integers(1, 500))
def test_ids_in_pieces_equal_the_ids_of_one_pass(named, text, chunk):
    tokenizer, safe = named
    stats = Stats()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "PIECE_CHARACTERS", 60)
        patch.setattr(module, "_LOOKAROUND", 30)
        chunks = [text[start : start + chunk] for start in range(0, len(text), chunk)]
        pieces = list(safe.pieces(chunks, stats))
        [ids] = safe.encode([text])
    assert "".join(pieces) == safe.decode(ids) == text
    assert max(map(len, pieces)) <= 90
    assert stats.notices() or ids == tokenizer(text).input_ids


def test_prose_is_never_cut_by_force_and_an_endless_word_is(named):
    _, safe = named
    prose, word = Stats(), Stats()
    assert len(list(safe.pieces(["<Lady Capulet> hi" * 7000], prose))) > 2
    assert len(list(safe.pieces(["a" * 60_000], word))) == 2
    assert not prose.notices() and "in two parts: 1" in word.notices()[0]


def test_names_are_one_token_and_other_special_tokens_stay_text(named):
    _, safe = named
    *names, literal = safe.encode([*NAMES, "<|endoftext|>"])
    assert [safe.decode(ids) for ids in names if len(ids) == 1] == NAMES
    assert safe.end_id not in literal


def test_gemmas_runs_of_spaces_are_decoded_as_spaces():
    tokenizer, text = SafeTokenizer(gemma()), "it is:\n\n    late"
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text
