"""Finding a model's files, in a folder or on the Hub, and reading them without loading the model."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from safetensors import safe_open

from lorakit.console import no_bars
from lorakit.errors import RunError, UserError, first_line
from lorakit.recipe import ModelSection, Quantize
from lorakit.system.file_names import INCOMING

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "*.model", ADAPTER_WEIGHTS]
_HOW_TO_TRUST = "pass --trust_remote_code (in a recipe, model.trust_remote_code: true)"


@dataclass(frozen=True)
class ModelFiles:
    """A base model, and the adapter that lies on it if one was named."""

    name: str
    """The base's Hub id, or its absolute folder."""
    revision: str | None
    """The base's commit, if it is on the Hub."""
    folder: Path
    trust_remote_code: bool
    adapter: Path | None = None

    @property
    def named_folder(self) -> Path:
        """The folder of what the user named."""
        return self.adapter or self.folder

    @cached_property
    def config(self) -> "PreTrainedConfig":
        from transformers import AutoConfig

        with reading(self.name, "config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @property
    def position_limit(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        """The base's embedding rows. A model that also reads images keeps its text settings a level down."""
        return self.config.get_text_config().vocab_size

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        folder = self.named_folder if (self.named_folder / "tokenizer_config.json").exists() else self.folder
        with reading(folder, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        # Without its files a tokenizer still loads, empty, and encodes every text as nothing.
        if not tokenizer("a", add_special_tokens=False).input_ids:
            raise UserError(f"{folder} has no tokenizer files. Save the model's tokenizer beside it.")
        return tokenizer

    @cached_property
    def weight_files(self) -> list[Path]:
        """The base's weights, downloaded if need be."""
        check_supported(self)
        files = self._fetched("model*.safetensors") or self._fetched("pytorch_model*.bin")
        if not files:  # When the Hub fails, the library gives whatever the cache holds.
            raise UserError(
                f"Found no weights (model.safetensors) for {self.name}. Name a whole model; for one on "
                "the Hub, check the connection (HF_HUB_OFFLINE must be unset)."
            )
        if files[0].suffix == ".bin" and not self.trust_remote_code:
            raise UserError(
                f"{self.name} has its weights only as a pickle ({files[0].name}), which can hold code. "
                f"If you trust it, {_HOW_TO_TRUST}."
            )
        return files

    def _fetched(self, pattern: str) -> list[Path]:
        if self.revision and not (self.folder / "model.safetensors").exists():  # Shards may be missing.
            if not (any(self.folder.glob(pattern)) or constants.HF_HUB_OFFLINE):
                logger.info(f"Fetching {pattern} of {self.name} from the Hub.")  # It may take minutes.
            _download(self.name, self.revision, [pattern])
        return sorted(self.folder.glob(pattern))

    @cached_property
    def fingerprint(self) -> str:
        """Tells bases apart by a row of every matrix, whatever the tensors are called or split into."""
        samples: set[bytes] = set()
        for file in self.weight_files:
            if file.suffix == ".bin":
                with file.open("rb") as pickle:
                    samples.add(hashlib.file_digest(pickle, "sha256").digest())
                continue
            with reading(file, "weights"), safe_open(file, "pt") as tensors:
                slices = map(tensors.get_slice, tensors.keys())
                samples.update(s[0].float().numpy().tobytes() for s in slices if len(s.get_shape()) == 2)
        return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]

    def check_finite(self) -> None:
        if self._not_finite:
            raise UserError(
                f"{self._not_finite} has values that are NaN or infinite, so the model is of no use. "
                "Get a fresh copy; or if its training diverged, train again with a lower learning rate."
            )

    @cached_property
    def _not_finite(self) -> str | None:
        """The first such weight of the adapter or the base."""
        adapter = [self.adapter / ADAPTER_WEIGHTS] if self.adapter else []
        for file in (*adapter, *self.weight_files):
            for name, tensor in saved_tensors(file):
                # A single number may be a mask's -inf, as in Pythia.
                is_weight = tensor.is_floating_point() and tensor.numel() > 1
                if is_weight and not all(extreme.isfinite() for extreme in tensor.aminmax()):
                    return f"{file}: {name}"
        return None

    @property
    def identity(self) -> str:
        """Tells apart the adapters of one base too."""
        if not self.adapter:
            return self.fingerprint
        weights = (self.adapter / ADAPTER_WEIGHTS).read_bytes()
        return f"{self.fingerprint}-{hashlib.sha256(weights).hexdigest()[:16]}"

    @property
    def adapter_tensor_names(self) -> list[str]:
        with safe_open(self.named_folder / ADAPTER_WEIGHTS, "pt") as tensors:
            return tensors.keys()

    def misfit(self, cause: str) -> UserError:
        """The error for an adapter that was trained on another base."""
        return UserError(
            f"{self.named_folder} does not fit the base model {self.name} ({cause}). "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on."
        )


def find_model(section: ModelSection) -> ModelFiles:
    """The files of what `section` names. From the Hub, it fetches all but the base's weights."""
    model = _locate(section)
    if (model.folder / ADAPTER_CONFIG).exists():
        return replace(_locate_base(model), adapter=model.folder)
    return _whole_model(model)


def check_supported(model: ModelFiles) -> None:
    """By its config alone."""
    from transformers.models.auto import modeling_auto as auto

    config, kind = model.config, model.config.model_type
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    # transformers would load BERT as a causal model, which then sees the very token that it predicts.
    reads_ahead = (
        config.is_encoder_decoder
        or (kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False))
        or getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    )
    if reads_ahead or not (kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_own_code):
        raise UserError(
            f"{model.name} is a {kind} model, which is no causal language model. "
            "Name one of the GPT kind, such as GPT-2, Llama, Qwen or Gemma."
        )
    saved_quantization(model)


def saved_quantization(model: ModelFiles) -> Quantize:
    """What the files hold. Of all quantized forms, only that of bitsandbytes can be trained on."""
    saved = getattr(model.config, "quantization_config", None)
    if not saved:
        return "none"
    if saved.get("quant_method", "bitsandbytes") == "bitsandbytes":
        if saved.get("load_in_4bit"):
            return "nf4"
        if saved.get("load_in_8bit"):
            return "int8"
    raise UserError(
        f"{model.name} is saved in a quantized form ({saved.get('quant_method', 'MLX or the like')}) that "
        "lorakit does not read. Name the float model that it was made from; model.quantize saves the memory."
    )


def check_float(model: ModelFiles, purpose: str) -> None:
    if saved_quantization(model) != "none":
        raise UserError(
            f"{model.name} is saved in bitsandbytes form, and {purpose} needs float weights. "
            "Name the float model that it was made from. For an adapter, docs/models.md says how."
        )


def saved_tensors(file: Path) -> Iterator[tuple[str, "torch.Tensor"]]:
    """One at a time. Each maps the file anew, so that what was read of the last one leaves the memory."""
    import torch

    with reading(file, "weights"):
        if file.suffix == ".bin":
            yield from torch.load(file, map_location="cpu", weights_only=True).items()
            return
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
        for name in names:
            with safe_open(file, "pt") as tensors:
                yield name, tensors.get_tensor(name)


def read_json(path: Path) -> dict[str, Any]:
    """One of a model folder's small JSON files."""
    with reading(path, "JSON"):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
        return content


@contextmanager
def reading(where: object, what: str) -> Iterator[None]:
    """Turn the many ways in which libraries reject a model's file into one error that names it."""
    try:
        yield
    except (MemoryError, RuntimeError, UserError):  # torch says by a RuntimeError that the memory ran out.
        raise
    except Exception as error:  # tokenizers raises a bare one.
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{where} needs to run Python code that comes with it. If you trust it, {_HOW_TO_TRUST}."
            ) from error
        raise UserError(
            f"{where}: cannot read the {what} ({first_line(error)}). If it is damaged or cut short, get a "
            "fresh copy; for a new kind of model, upgrade transformers."
        ) from error


def _locate(section: ModelSection) -> ModelFiles:
    name, trusted = section.name, section.trust_remote_code
    path = Path(name).expanduser()
    if (path / INCOMING).exists():
        raise UserError(f"{name} was left half written. Run the command that wrote it again.")
    if path.is_dir():
        return ModelFiles(str(path.resolve()), None, path.resolve(), trusted)
    if path.is_absolute() or name.startswith(".") or (path.parent.is_dir() and path.parent != Path()):
        raise UserError(f"There is no model folder at {name}. Check the path, or give a Hub id.")
    folder = _download(name, section.revision, [*_SMALL_FILES, "*.py"] if trusted else _SMALL_FILES)
    return ModelFiles(name, folder.name, folder, trusted)


def _locate_base(adapter: ModelFiles) -> ModelFiles:
    file = adapter.folder / ADAPTER_CONFIG
    config = read_json(file)
    if not config.get("peft_type"):
        raise UserError(
            f"{adapter.folder} is no peft adapter, as its {ADAPTER_CONFIG} has no peft_type. If mlx-lm or "
            "another tool made it, fuse it into a whole model with that tool, and name that model."
        )
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str) or not isinstance(revision, str | None):
        raise UserError(f"{file} names no base model. Set base_model_name_or_path in it.")
    section = ModelSection(name=name, revision=revision, trust_remote_code=adapter.trust_remote_code)
    try:
        return _whole_model(_locate(section))
    except UserError as error:
        raise UserError(f"{file}: cannot get the base model (base_model_name_or_path). {error}") from error


def _whole_model(model: ModelFiles) -> ModelFiles:
    if not (model.folder / "config.json").exists():
        raise UserError(
            f"{model.name} is neither a model nor an adapter: it has no config.json or {ADAPTER_CONFIG}. "
            "Name a folder with one of them: a finished run, or a checkpoint in run/, but no GGUF export."
        )
    return model


@no_bars()
def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    snapshot = partial(
        snapshot_download, name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
    )
    try:
        return Path(snapshot())
    except (HTTPError, OSError, HFValidationError, RuntimeError) as error:  # The last is hf_xet's.
        if not isinstance(error, HFValidationError):
            # The library may ask the Hub for a commit's list of files, though the cache has them all.
            # And if the Hub names a newer commit and then fails, it seeks only that one in the cache.
            with suppress(LocalEntryNotFoundError):
                return Path(snapshot(local_files_only=True))
        raise _not_downloaded(name, revision, error) from error


def _not_downloaded(name: str, revision: str | None, error: Exception) -> Exception:
    answer = next((each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)), None)
    status, said = (answer.response.status_code, answer.server_message) if answer else (None, None)
    # Of a name that does not exist, it says that the password is wrong.
    is_telling = said and type(answer) is not RepositoryNotFoundError
    advice = f" The Hub says: {' '.join(str(said).split())}" if is_telling else ""
    if isinstance(answer, GatedRepoError):
        return UserError(
            f"{name} is gated. Accept its licence at {constants.ENDPOINT}/{name}, and run `hf auth login` "
            f"with a token of the same account.{advice}"
        )
    if isinstance(error, HFValidationError) or status in (401, 403, 404):
        at = f" at revision {revision}" if revision else ""
        return UserError(
            f"{name} is not a folder, and the Hub has no such model{at} that you may read. "
            f"Check the name; for a private model, run `hf auth login`.{advice}"
        )
    if isinstance(error, HfHubHTTPError | LocalEntryNotFoundError | OfflineModeIsEnabled):
        return UserError(
            f"{name} is not in the cache, and the Hub cannot be reached. "
            f"Connect once to download it (HF_HUB_OFFLINE must be unset), or name a model folder.{advice}"
        )
    return RunError(
        f"The download of {name} broke off ({first_line(error)}). Check the connection and the free disk "
        "space, and run the same command again."
    )
