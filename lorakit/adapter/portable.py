"""transformers 5's files, such that transformers 4.57 reads them alike. llama.cpp's converter pins that."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lorakit.model.files import read_json


def respell_config(folder: Path) -> None:
    file = folder / "config.json"
    write_json(file, json.loads(file.read_bytes(), object_hook=_respelled))


def _respelled(config: dict[str, Any]) -> dict[str, Any]:
    """4.57 passes over rope_parameters, and would rotate by its defaults without a word."""
    rope, kind = dict(config.get("rope_parameters") or {}), config.get("model_type")
    if "mtp_num_hidden_layers" in config:  # transformers leaves out those layers' weights.
        config["mtp_num_hidden_layers"] = 0
    if kind == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in name else "mamba" for name in config["layer_types"]]
    if kind in ("gemma3_text", "gemma3n_text", "olmo3"):
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind == "gpt_neox":
        config |= {"rotary_emb_base": config["rope_theta"], "rotary_pct": config["partial_rotary_factor"]}
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope
        if kind == "phi3":  # It takes three keys and no more.
            del rope["original_max_position_embeddings"]
            rope["type"] = rope.pop("rope_type")
    return config


def respell_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, base: Path | None) -> None:
    config = read_json(folder / "tokenizer_config.json")
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if "auto_map" not in config:  # A family's class would redo tokenizer.json by the rules of its version.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config |= {key: getattr(tokenizer, key) for key in ("model_input_names", "padding_side")}
    if base and (base / "tokenizer.model").exists():  # The converter reads these two, not tokenizer.json.
        shutil.copyfile(base / "tokenizer.model", folder / "tokenizer.model")
        added = read_json(folder / "tokenizer.json")["added_tokens"]
        config["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    write_json(folder / "tokenizer_config.json", config)


def write_json(file: Path, content: object) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
