"""An adapter alone as a GGUF file, for llama.cpp's --lora and Ollama's ADAPTER."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from lorakit.adapter.open import open_named
from lorakit.errors import UserError
from lorakit.export.gguf import GGUFExporter, as_float, families, gguf
from lorakit.export.merge import public_template
from lorakit.export.prompts import Prompts
from lorakit.model.load import build_model
from lorakit.model.lora import rewrites_base
from lorakit.system.file_names import GGUF, GGUF_LORA

_TEMPLATE = "chat_template.jinja"
_IN_A_BLOCK = re.compile(r"\.\d+\..*\.lora_[AB]\.weight$")


class GGUFLoraExporter(GGUFExporter):
    folder_suffix, merges = "gguf-lora", False

    def check(self) -> None:
        saved, source = self.saved, self.saved.source
        if not saved.lora or self.dtype == "q8_0":
            raise UserError("gguf-lora takes an adapter, and any --dtype but q8_0. Use --format gguf.")
        super().check()
        ours = self.prompts
        base = Prompts(public_template(open_named(source.folder, source.trust_remote_code)))
        others = [name for name in source.adapter_tensor_names if not _IN_A_BLOCK.search(name)]
        traits = {
            "has tokens or embedding rows of its own": saved.added_ids or saved.lora.trainable_token_indices,
            "rescales its base's weights (DoRA)": saved.lora.use_dora,
            "rewrites its base when it loads": rewrites_base(saved.lora.init_lora_weights),
            f"holds more than LoRA on the blocks ({''.join(others[:1])})": others,
            # The base's file decides these.
            "starts, spaces or ends its texts otherwise than its base": (
                (ours.added_start, ours.adds_space) != (base.added_start, base.adds_space)
                or {*ours.template.stop_ids} - {*base.template.stop_ids}
            ),
        }
        if trait := next(filter(traits.get, traits), None):
            raise UserError(f"{saved.name} {trait}, which gguf-lora cannot express. Use --format gguf.")
        # llama.cpp would take any base of the same shape, so the name tells bases apart.
        name = re.sub(r"[^\w.-]", "-", Path(source.name).name)
        self.base_folder = f"{name}-{source.fingerprint[:6]}-gguf"

    def write(self, model: PeftModel, folder: Path) -> None:
        writer, tensors = gguf.GGUFWriter(folder / GGUF_LORA, self.family.architecture), dict[str, Any]()
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        # 0 means a scale of 1. Each B holds its own, so rsLoRA and ranks or alphas by layer are exact.
        writer.add_float32("adapter.lora.alpha", 0)
        for name, layer in model.get_base_model().named_modules():
            if isinstance(layer, LoraLayer):
                a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
                for target, rows in families.arranged(self.config, f"{name}.weight", b).items():
                    tensors |= {f"{target}.lora_a": a, f"{target}.lora_b": rows * layer.scaling["default"]}
        self.save(writer, tensors, folder, f"FROM ../{self.base_folder}/{GGUF}\nADAPTER {GGUF_LORA}")
        (folder / _TEMPLATE).write_bytes(self.prompts.gguf_template().encode())

    def read(self, folder: Path) -> PreTrainedModel:
        model = build_model(replace(self.saved.spec(), lora=None))
        stored = {tensor.name: as_float(tensor) for tensor in gguf.GGUFReader(folder / GGUF_LORA).tensors}
        for name, weight in families.weights_of(model).items():
            if f"{name}.lora_a" in stored:
                weight += (stored[f"{name}.lora_b"] @ stored[f"{name}.lora_a"]).view(weight.shape)
        return model

    def export(self, folder: Path) -> dict[str, Any]:
        source, output = self.saved.source, folder.parent
        base, temperature = output.with_name(self.base_folder), self.saved.answers.sampling["temperature"]
        # By its folder, which is the very revision of training.
        make = ["lorakit", "merge", source.folder, "--format", "gguf", "--output", base]
        serve = ["llama-server", "-m", base / GGUF, "--lora", output / GGUF_LORA]
        serve += ["--chat-template-file", output / _TEMPLATE, "--temp", temperature]
        commands = {"make_base": shlex.join(map(str, make)), "serve": shlex.join(map(str, serve))}
        return super().export(folder) | {"base": source.name, **commands}
