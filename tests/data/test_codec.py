import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lorakit.data import codec as codec_module
from lorakit.data.codec import Codec
from lorakit.data.tokens import add_tokens

NAMES = ["<Lady Capulet>", "<José>", "<😀>"]
WORDS = [*NAMES, "hello", " world", " ", "  ", "\n", "\n\n", "'s", ".", "é", "日本", "12"]


@pytest.fixture(scope="module")
def named(tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    add_tokens(tokenizer, NAMES)
    return tokenizer, Codec(tokenizer, NAMES)


@given(st.lists(st.sampled_from(WORDS), min_size=60, max_size=200).map("".join), st.integers(1, 500))
def test_ids_in_pieces_equal_the_ids_of_one_pass(named, text, chunk):
    tokenizer, codec = named
    forced = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec_module, "PIECE_CHARACTERS", 60)
        patch.setattr(codec_module, "_LOOKAROUND", 30)
        chunks = [text[start : start + chunk] for start in range(0, len(text), chunk)]
        pieces = list(codec.pieces(chunks, lambda: forced.append(True)))
        [ids] = codec.encode([text])
    assert "".join(pieces) == codec.decode(ids) == text
    assert max(map(len, pieces)) <= 90
    assert forced or ids == tokenizer(text).input_ids


def test_prose_is_never_cut_by_force_and_an_endless_word_is(named):
    _, codec = named
    forced = []
    assert len(list(codec.pieces(["<Lady Capulet> hi" * 7000], lambda: forced.append("prose")))) > 2
    assert len(list(codec.pieces(["a" * 60_000], lambda: forced.append("word")))) == 2
    assert forced == ["word"]


def test_names_are_one_token_and_other_special_tokens_stay_text(named):
    _, codec = named
    *names, literal = codec.encode([*NAMES, "<|endoftext|>"])
    assert [codec.decode(ids) for ids in names if len(ids) == 1] == NAMES
    assert codec.end_id not in literal
