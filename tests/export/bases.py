"""A tiny random chat model of each family that has GGUF, with its traits and its kind of tokenizer."""

import json
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers import GemmaTokenizer, PreTrainedTokenizerFast

TEXT = "Hello world, it's 12345 and/or\n\nthe  quick brownFox is late. What is the colour?\n/ It is blue."
_REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UP, _LOW = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CL100K = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{_REST}"
O200K = f"{_LEAD}{_UP}*{_LOW}+{_ENDINGS}?|{_LEAD}{_UP}+{_LOW}*{_ENDINGS}?|" + _REST.replace(r"n]*|", r"n/]*|")


def _chat(tokenizer, *, starts, rstrip=False):
    """Each turn is a role's token, a line break, the text, an end token and a line break."""
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False, rstrip=rstrip) for text in roles])
    turns = "".join(
        f"{{% if m.role == '{role[2:-2]}' %}}{{{{ '{role}\n' + m.content + '<|end|>\\n' }}}}{{% endif %}}"
        for role in roles[:3]
    )
    tokenizer.chat_template = (
        f"{'{{ bos_token }}' if starts else ''}{{% for m in messages %}}{turns}{{% endfor %}}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
    )
    if starts:
        start = tokenizer.bos_token, tokenizer.bos_token_id
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            [start[0], "$A"], special_tokens=[start]
        )
    return tokenizer


def byte_level(pattern=None, *, starts=False, whole_words=False, inverted=False, rstrip=False):
    """The merges are learned across words, so that the ids show where a text was split."""
    backend = Tokenizer(models.BPE(ignore_merges=whole_words))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False, use_regex=False), decoders.ByteLevel()
    options = {
        "special_tokens": ["<s>", "</s>"],
        "initial_alphabet": ByteLevel.alphabet(),
        "show_progress": False,
    }
    pieces = [TEXT[start : start + 4] for start in range(len(TEXT))]
    backend.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=330, **options))
    split = (
        Split(Regex(pattern), "removed" if inverted else "isolated", inverted) if pattern else Digits(True)
    )
    backend.pre_tokenizer = Sequence([split, ByteLevel(False, use_regex=not pattern)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return _chat(tokenizer, starts=starts, rstrip=rstrip)


def _pieces(special, runs=()):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("l", "o"), ("▁", "i"), ("▁i", "s"), ("o", "r"), *runs]
    letters = sorted({*TEXT.replace(" ", "▁")} - (set() if runs else {"\n"}))
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    return {piece: id_ for id_, piece in enumerate(pieces)}, merges


def gemma():
    """Runs of spaces and of line breaks are added tokens."""
    vocabulary, merges = _pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], [("\n", "\n"), ("▁", "▁")])
    tokenizer = GemmaTokenizer(vocab=vocabulary, merges=merges, extra_special_tokens={"boi_token": "<image>"})
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    return _chat(tokenizer, starts=True)


def phi3():
    """A space follows every added token, which first takes in the white space after it."""
    backend = Tokenizer(models.BPE(*_pieces(["<unk>", "<s>", "</s>"]), byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return _chat(tokenizer, starts=False, rstrip=True)


def rope(kind="default", **more):
    return {"rope_type": kind, "rope_theta": 50.0, **more}


SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": None, "rope_parameters": rope()}
LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16
)
GEMMA = {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA["rope_parameters"] = {
    "full_attention": rope("linear", factor=8.0),
    "sliding_attention": rope(rope_theta=10_000.0),
}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
VISION |= {"image_size": 8, "patch_size": 4}
LONGROPE = rope("longrope", short_factor=[1.0, 1.5, 2.0, 2.5, 3.0, 3.5], long_factor=[9.0] * 6)
PHI4 = {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "tie_word_embeddings": True}
PHI4 |= {"max_position_embeddings": 8192, "original_max_position_embeddings": 512, "sliding_window": 16384}
GRANITE = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}
GRANITE4 = {"num_local_experts": 0, "shared_intermediate_size": 128, "position_embedding_type": "rope"}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}

BASES = {
    "llama3": (
        "llama",
        lambda: byte_level(CL100K, starts=True, whole_words=True),
        {"rope_parameters": LLAMA3},
    ),
    "gemma3": ("gemma3_text", gemma, GEMMA),
    "gemma3 with images": ("gemma3", gemma, GEMMA | {"vocab_size": 320, "sliding_window": 512}),
    "smollm3": ("smollm3", lambda: byte_level(CL100K, whole_words=True), {"num_hidden_layers": 4}),
    "lfm2": ("lfm2", lambda: byte_level(CL100K, starts=True), LFM2),
    "granite3": ("granite", byte_level, GRANITE),
    "granite4": (
        "granitemoehybrid",
        lambda: byte_level(CL100K, inverted=True),
        GRANITE | GRANITE4 | {"layer_types": ["attention"] * 2},
    ),
    "phi3": ("phi3", phi3, {"sliding_window": 511}),
    "phi4": ("phi3", lambda: byte_level(O200K, inverted=True, rstrip=True), PHI4),
}


def save_base(save_random_model, name, **changes):
    kind, tokenizer, settings = BASES[name]
    settings = json.loads(json.dumps(SHAPE | settings | changes))  # A config writes into what it is given.
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
        settings["initializer_range"] = 0.2
    folder = save_random_model(kind, tokenizer(), **settings)
    # Norms all start alike, so that one in another's place would not show.
    tensors = load((file := Path(folder, "model.safetensors")).read_bytes())  # Windows keeps a mapped file.
    in_order = sorted(tensors.items())  # They come in another order each time.
    moved = {key: value + 0.3 * torch.randn_like(value) * (value.dim() == 1) for key, value in in_order}
    save_file(moved, file, {"format": "pt"})
    return folder
