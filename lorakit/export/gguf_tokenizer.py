"""A tokenizer as a GGUF file's metadata, and back.

The file holds only the tokens and merges. How text is split before them is a name, from llama.cpp's list.
"""

import json
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from lorakit.data.template import ChatTemplate

if TYPE_CHECKING:
    from gguf import GGUFWriter

END_OF_DEFAULTS = "{#- The model's chat template follows. -#}"
SENTENCEPIECE = "default"
NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"


def _words(digits: str, words: str = _ENDINGS + "|" + _LEAD + r"\p{L}+", slash: str = "") -> list[Any]:
    pattern = rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
_PRE_TOKENIZERS: dict[str, tuple[list[Any], bool]] = {
    "gpt-2": ([_BYTE_LEVEL], False),
    "smollm": ([pre_tokenizers.Digits(individual_digits=True), _BYTE_LEVEL], False),
    "qwen2": (_words(r"\p{N}"), False),
    "llama-bpe": (_words(r"\p{N}{1,3}"), True),
    "dbrx": (_words(r"\p{N}{1,3}"), False),
    "gpt-4o": (_words(r"\p{N}{1,3}", _CASED_WORDS, "/"), False),
}
"""By llama.cpp's name: the steps, and whether a word in the vocabulary is taken whole, without merging."""
_MARKS_SPACES = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
_PREPENDS = [{"type": "Prepend", "prepend": "▁"}]


def pre_tokenizer_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """By what the loaded tokenizer does, which is how the model was trained. Empty if llama.cpp cannot."""
    definition = _definition(tokenizer)
    model = definition["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return ""
    normalizing, splitting = _steps(definition["normalizer"]), _steps(definition["pre_tokenizer"])
    if model["byte_fallback"] and model["vocab"].keys() >= {*_BYTES} and not model["ignore_merges"]:
        # Gemma's splits at spaces, when none is left.
        steps = normalizing + [step for step in splitting if step.get("pattern") != {"String": " "}]
        is_metaspace = [(step.get("replacement"), step.get("split")) for step in steps] == [("▁", False)]
        is_replaced = steps in (_MARKS_SPACES, _PREPENDS + _MARKS_SPACES)
        return SENTENCEPIECE if is_metaspace or is_replaced else ""
    # llama.cpp composes no accents, but nearly all text has them composed already.
    if normalizing not in ([], [{"type": "NFC"}]):
        return ""
    for name, (known, takes_words_whole) in _PRE_TOKENIZERS.items():
        state = json.loads(pre_tokenizers.Sequence(known).__getstate__())
        if (splitting, model["ignore_merges"]) == (_steps(state), takes_words_whole):
            return name
    return ""


def write_tokenizer(writer: "GGUFWriter", template: ChatTemplate, pre_tokenizer: str, rows: int) -> None:
    """One token for each embedding row."""
    tokenizer = template.tokenizer
    model = _definition(tokenizer.pretrained)["model"]
    stops = [id_ for id_ in dict.fromkeys(template.stop_ids) if id_ != template.end_id]
    # llama.cpp does not print control tokens, so ours are not such.
    controls = {
        template.start_id,
        template.end_id,
        *stops,
        *map(tokenizer.added_ids.get, tokenizer.unmatched),
    }
    tokens = {id_: (f"[unused {id_}]", UNUSED) for id_ in range(rows)}
    tokens |= {id_: (text, NORMAL) for text, id_ in model["vocab"].items()}
    tokens |= {
        id_: (text, CONTROL if id_ in controls else USER_DEFINED) for text, id_ in tokenizer.added_ids.items()
    }
    if pre_tokenizer == SENTENCEPIECE:
        tokens |= {model["vocab"][text]: (text, BYTE) for text in _BYTES}
        # Gemma's runs of line breaks. Ollama would cut an added one into the shortest that it has.
        tokens |= {id_: (text, NORMAL) for text, id_ in model["vocab"].items() if text.isspace()}
        # Of all neighbours, llama.cpp joins those that make the token with the highest score.
        scores = {"".join(pair): -1.0 - rank for rank, pair in reversed([*enumerate(model["merges"])])}
        writer.add_token_scores([scores.get(text, -1e9) for text, _ in tokens.values()])
    writer.add_tokenizer_model("llama" if pre_tokenizer == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    # llama.cpp needs one, and this one never applies.
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["[no merges]"])
    writer.add_bos_token_id(template.start_id)
    writer.add_eos_token_id(template.end_id)
    for add, id_ in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(id_)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's own engine reads these instead.


def read_tokenizer(fields: dict[str, Any]) -> PreTrainedTokenizerBase:
    """The tokenizer that llama.cpp makes of a file's metadata."""
    metadata = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    tokens = metadata["tokens"]
    vocabulary = {text: id_ for id_, text in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in metadata["merges"] if merge.replace(" ", "") in vocabulary]
    if metadata["pre"] == SENTENCEPIECE:
        backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        prefix = [normalizers.Prepend("▁")] if metadata["add_space_prefix"] else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=len(prefix))])
    else:
        steps, takes_words_whole = _PRE_TOKENIZERS[metadata["pre"]]
        backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=takes_words_whole))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in added_tokens(fields)])
    start, end = (tokens[metadata[f"{name}_token_id"]] for name in ("bos", "eos"))
    if metadata["add_bos_token"]:
        special = [(start, metadata["bos_token_id"])]
        backend.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=special)
    own_template = metadata.get("tokenizer.chat_template", "").rpartition(END_OF_DEFAULTS)[2]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=end, chat_template=own_template or None
    )


def added_tokens(fields: dict[str, Any]) -> list[str]:
    tokens = zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"], strict=True)
    return [text for text, kind in tokens if kind in (CONTROL, USER_DEFINED)]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list, without what only affects offsets."""
    if stage and stage["type"] == "Sequence":
        return [
            step for part in stage.get("normalizers", stage.get("pretokenizers", ())) for step in _steps(part)
        ]
    if stage and stage.get("invert") and stage["behavior"] == "Removed":  # The patterns leave nothing over.
        stage = stage | {"invert": False, "behavior": "Isolated"}
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}] if stage else []


def _definition(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())
