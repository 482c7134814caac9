"""Tiny random models and a tokenizer of their own, so that the tests are quick and need no network."""

import gc
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # The only Hub here is a local one.
# Tiny models are faster on one thread, and subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
# The kernels are compiled once for all tests, and kept for the next time.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/kernels"))

gc.set_threshold(20_000)  # The libraries make many objects, and few cycles.

with suppress(ImportError):  # tests/gpu runs without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")

SENTENCES = [
    "hello world, hi there you",
    "the quick brown fox jumps over the lazy dog",
    "Ann said that the train is late again, so we walk.",
    "what is the colour of the sky? it is blue.\n\n  Indeed  it is.",
]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LORAKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every run collects garbage, and would spend half its time on the libraries' own objects."""
    gc.freeze()


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """A byte-level BPE tokenizer that works like GPT-2's, with a few hundred tokens."""
    from transformers import GPT2Tokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    GPT2Tokenizer().train_new_from_iterator(SENTENCES * 2, 400, show_progress=False).save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(tokenizer_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture(scope="session")
def save_random_model(tmp_path_factory, tokenizer_folder):
    """Saves a random model of a transformers model type, with the tiny tokenizer, and returns its folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    def save(model_type, tokenizer=None, **shape):
        folder = tmp_path_factory.mktemp(model_type)
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(tokenizer_folder)
        end = tokenizer.eos_token_id
        shape = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, **shape}
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny(save_random_model):
    """The folder of a random 2-layer GPT-2 with 128 positions."""
    # Larger weights than GPT-2's own start give logits that can be told apart.
    return save_random_model("gpt2", n_layer=2, n_embd=64, n_head=2, n_positions=128, initializer_range=0.1)


@pytest.fixture(scope="session")
def tiny_llama(save_random_model):
    """A random 2-layer Llama whose tokenizer works like SentencePiece: it marks spaces, and adds a start."""
    from transformers import LlamaTokenizer

    letters = sorted({*"".join(SENTENCES).replace(" ", "▁")} - {"\n"})
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("l", "o"), ("▁", "w"), ("o", "r"), ("▁", "he")]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *letters,
        *map("".join, merges),
    ]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    return save_random_model("llama", tokenizer, num_hidden_layers=2, initializer_range=0.1, **shape)


@pytest.fixture
def work(tmp_path, tiny):
    from tests.runs import Workspace

    return Workspace(tmp_path, tiny)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny):
    """A finished run with added tokens. Tests copy it before they change it."""
    from tests.runs import NAMES, Workspace

    workspace = Workspace(tmp_path_factory.mktemp("trained"), tiny)
    workspace.result = workspace.fit(tokens={"add": NAMES})
    return workspace


@pytest.fixture(scope="session")
def sorter(tmp_path_factory, tiny):
    """A finished run that answers with one of two labels: the word that the prompt ends in."""
    from tests.runs import Workspace

    workspace = Workspace(tmp_path_factory.mktemp("sorter"), tiny)
    workspace.data = workspace.folder / "data.jsonl"
    rows = [
        {"prompt": f"{n} {word} {word}", "completion": word} for n in range(10, 34) for word in ("fox", "dog")
    ]
    workspace.write(map(json.dumps, rows))
    recipe = json.loads(workspace.recipe.read_text()) | {
        "data": {"train": "data.jsonl", "eval_fraction": 0.25}
    }
    recipe["train"] |= {"max_steps": 60, "batch_size": 8, "save_epochs": None}
    workspace.recipe.write_text(json.dumps(recipe))
    workspace.result = workspace.fit()
    return workspace
