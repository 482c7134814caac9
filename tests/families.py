"""The smallest shape of each family in docs/models.md that still has the family's traits."""

import pytest

SHAPE = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "initializer_range": 0.1}
MLP = {**SHAPE, "intermediate_size": 32}
LLAMA = {**MLP, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
WINDOWED = {**LLAMA, "sliding_window": 8}
NESTED = {**LLAMA, "vocab_size": 384}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
DELTA = {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
DELTA |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
PACKS, FUSES = "packing", "fused head and loss"
BOTH = {PACKS, FUSES}

FAMILIES = {
    "gpt2": (SHAPE, BOTH),
    "gpt_neo": ({**SHAPE, "attention_types": [[["local"], 1]], "window_size": 8}, {FUSES}),
    # Untied, and with spare rows, like Pythia.
    "gpt_neox": ({**MLP, "vocab_size": 384}, BOTH),
    "gptj": ({**SHAPE, "rotary_dim": 8}, BOTH),
    "gpt_bigcode": (SHAPE, BOTH),
    "opt": ({**SHAPE, "ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.1}, BOTH),
    "bloom": (SHAPE, {FUSES}),
    "xglm": ({**SHAPE, "ffn_dim": 32, "init_std": 0.1}, {FUSES}),
    "biogpt": (MLP, {FUSES}),
    "falcon": (SHAPE, {FUSES}),
    "llama": ({**LLAMA, "tie_word_embeddings": True}, BOTH),
    "mistral": (WINDOWED, {FUSES}),
    "mixtral": ({**LLAMA, "num_local_experts": 2}, BOTH),
    "qwen2": (LLAMA, BOTH),
    "qwen3": (LLAMA, BOTH),
    "qwen3_5": (
        {
            "text_config": {**NESTED, **DELTA, "num_hidden_layers": 2, "full_attention_interval": 2},
            "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16},
        },
        {FUSES},
    ),
    "gemma": (LLAMA, BOTH),
    "gemma2": (WINDOWED, {FUSES}),
    "gemma3_text": (WINDOWED, {FUSES}),
    "gemma3": (
        {
            "text_config": {**NESTED, "sliding_window": 8},
            "vision_config": {**MLP, "image_size": 8, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
        {FUSES},
    ),
    "phi": (MLP, BOTH),
    "phi3": (LLAMA, BOTH),
    "granite": ({**LLAMA, "logits_scaling": 2.0, "embedding_multiplier": 3.0}, BOTH),
    "olmo2": (LLAMA, BOTH),
    "smollm3": (LLAMA, BOTH),
    "lfm2": ({**LLAMA, "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, {FUSES}),
    "mamba": ({"num_hidden_layers": 1, "hidden_size": 32, "state_size": 4}, {FUSES}),
    "falcon_h1": ({**LLAMA, **MAMBA}, {FUSES}),
}
"""By model type: its settings, and which of the two large fast paths equal its own computation."""
_QUICK = ("gpt_neox", "llama", "gemma2")
SWEEP = [pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.slow]) for name in FAMILIES]
"""For parametrize. A few unlike families always run, and the rest with the slow tests."""
