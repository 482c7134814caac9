import pytest

from lorakit.data.records import Stats
from lorakit.data.tokenizer import add_tokens, wanted_tokens
from lorakit.errors import UserError
from lorakit.recipe import TokensSection


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        '"José","3"\r\n"Lady Capulet","2"\r\n"NA","1"\r\n',
        "José\n\n Lady Capulet \nNA\nJosé",
        "<José>\n<Lady Capulet>\n<NA>\n",
        "Name;Count\nJosé;3\nLady Capulet;2\n;\nNA;1\n",
        "sep=,\nMy friends\n\nusername,messages\nJosé,3\nLady Capulet,2\nNA,1\n",
        "José\t3\nLady Capulet\t2\nNA\t1\n",
        "José\nLady Capulet,2\nNA,1\n",
        "# Exported today\nJosé,n/a\nLady Capulet,2\nNA,1\n",
        "Who,Messages\nJosé,3\nLady Capulet,2\nNA,1\n",
    ],
)
def test_speakers_saved_in_any_way(tmp_path, content, encoding):
    (tmp_path / "names.txt").write_bytes(content.encode(encoding))
    section = TokensSection(add=["[PAD]"], speakers=str(tmp_path / "names.txt"))
    assert wanted_tokens(section, None, Stats()) == ["[PAD]", "<José>", "<Lady Capulet>", "<NA>"]


def test_a_speaker_called_user_is_no_header(tmp_path):
    (tmp_path / "names.csv").write_text("Ann,9\nuser,3\nBo,1\n")
    section = TokensSection(speakers=str(tmp_path / "names.csv"))
    assert wanted_tokens(section, None, Stats()) == ["<Ann>", "<user>", "<Bo>"]


def test_an_empty_speakers_file_is_refused(tmp_path):
    (tmp_path / "names.csv").write_text("name\n")
    with pytest.raises(UserError, match="lists no speakers"):
        wanted_tokens(TokensSection(speakers=str(tmp_path / "names.csv")), None, Stats())


def test_new_tokens_get_ids_in_order_and_a_special_one_keeps_its_id(tokenizer):
    size, end = len(tokenizer), tokenizer.eos_token_id
    tokens = ["<b>", "<|endoftext|>", "<a>"]
    add_tokens(tokenizer, tokens)
    assert tokenizer.convert_tokens_to_ids(tokens) == [size, end, size + 1]


@pytest.mark.parametrize(("token", "message"), [("Ann", "ordinary token.*<Ann>"), (" ", "blank")])
def test_tokens_that_would_do_harm_are_refused(tokenizer, token, message):
    with pytest.raises(UserError, match=message):
        add_tokens(tokenizer, [token])
