"""The smallest shape of each family in docs/models.md that still has the family's traits."""

import pytest
import transformers

IS_OLD = transformers.__version__.startswith("5.17.")
"""docs/models.md names what that cannot do."""

SHAPE = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "initializer_range": 0.1}
MLP = {**SHAPE, "intermediate_size": 32}
LLAMA = {**MLP, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
WINDOWED = {**LLAMA, "sliding_window": 8}
_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}
LONG_ROPE = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "longrope", **_FACTORS}}
CAPPED = {"attn_logit_softcapping": None if IS_OLD else 0.1}  # The old stock attention passes over a cap.
NESTED = {**LLAMA, "vocab_size": 384}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
DELTA = {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
DELTA |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}

FAMILIES = {
    "gpt2": (SHAPE, ""),
    "gpt_neo": ({**SHAPE, "attention_types": [[["local"], 1]], "window_size": 8}, ""),
    # Untied, and with spare rows, like Pythia.
    "gpt_neox": ({**MLP, "vocab_size": 384}, "Pythia"),
    "gptj": ({**SHAPE, "rotary_dim": 8}, ""),
    "gpt_bigcode": (SHAPE, "StarCoder"),
    "opt": ({**SHAPE, "ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.1}, ""),
    "bloom": (SHAPE, ""),
    "xglm": ({**SHAPE, "ffn_dim": 32, "init_std": 0.1}, ""),
    "biogpt": (MLP, ""),
    "falcon": (SHAPE, ""),
    "llama": ({**LLAMA, "tie_word_embeddings": True}, "SmolLM2, TinyLlama"),
    "mistral": (WINDOWED, ""),
    "mixtral": ({**LLAMA, "num_local_experts": 2}, ""),
    "qwen2": (LLAMA, ""),
    "qwen3": (LLAMA, ""),
    "qwen3_5": (
        {
            "text_config": {**NESTED, **DELTA, "num_hidden_layers": 2, "full_attention_interval": 2},
            "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16},
        },
        "",
    ),
    "gemma": (LLAMA, ""),
    "gemma2": ({**WINDOWED, **CAPPED}, ""),
    "gemma3_text": (WINDOWED, ""),
    "gemma3": (
        {
            "text_config": {**NESTED, "sliding_window": 8},
            "vision_config": {**MLP, "image_size": 8, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
        "",
    ),
    "phi": (MLP, ""),
    "phi3": ({**WINDOWED, "intermediate_size": 64}, "Phi-4"),
    "granite": ({**LLAMA, "logits_scaling": 2.0, "embedding_multiplier": 3.0}, ""),
    "olmo2": (LLAMA, ""),
    "smollm3": (LLAMA, ""),
    "lfm2": ({**LLAMA, "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, ""),
    "mamba": ({"num_hidden_layers": 1, "hidden_size": 32, "state_size": 4}, ""),
    "falcon_h1": ({**LLAMA, **MAMBA}, ""),
}
"""By model type: its settings, and models of that type that go by another name."""
_QUICK = ("gpt_neox", "llama", "gemma2")
SWEEP = [pytest.param(name, marks=[] if name in _QUICK else [pytest.mark.slow]) for name in FAMILIES]
"""For parametrize. A few unlike families always run, and the rest with the slow tests."""
