"""`predict` beside stock peft and llama-server, and `eval`: python -m benchmarks.answering ADAPTER ROWS"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from typing import Any

HERE = Path(__file__).parents[1]
BATCH = 32

Timed = tuple[list[str], float]
"""The answers, and the seconds from the loaded model to the last of them."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("rows", type=Path, help="JSON Lines with prompt and completion")
    parser.add_argument("--count", type=int, default=200, help="the rows that each side answers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--released", type=Path, help="an earlier checkout, to compare `eval` on all rows with"
    )
    options = parser.parse_args()

    import lorakit
    from benchmarks.studies import print_table
    from lorakit.system.hardware import choose_hardware

    adapter, rows = options.adapter, list(map(json.loads, options.rows.read_bytes().splitlines()))
    prompts, references = ([row[key] for row in rows[: options.count]] for key in ("prompt", "completion"))
    limit = json.loads((adapter / "lorakit.json").read_bytes())["answers"]["max_tokens"]
    lorakit.predict(adapter, prompts[:1])  # The parity check and the kernels are made once for a machine.
    print(f"{adapter.name} on {choose_hardware('cpu').describe()}, {options.rounds} rounds.\n")
    with tempfile.TemporaryDirectory() as folder:
        sides: dict[str, Callable[[list[str]], Timed]] = {
            f"stock peft, merged, batches of {BATCH}": partial(stock, adapter, limit),
            "lorakit predict": partial(ours, adapter),
        }
        if shutil.which("llama-server") and options.rounds:
            lorakit.merge(adapter, output=Path(folder, "merged"), format="gguf", dtype="q8_0")
            gguf = Path(folder, "merged/model.gguf")
            sides[f"llama-server, q8_0, {BATCH} slots"] = partial(llama_server, gguf, limit)
        rounds = [[in_process(side, prompts) for side in sides.values()] for _ in range(options.rounds)]
        table, first = [], ()
        for label, runs in zip(sides, zip(*rounds, strict=True), strict=False):
            answers, answering, whole = zip(*runs, strict=True)
            first = first or (median(answering), median(whole))
            right = fmean(a.strip() == b for a, b in zip(answers[0], references, strict=True))
            times = (
                f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f}), {stocks / median(own):.1f}x"
                for own, stocks in zip((answering, whole), first, strict=True)
            )
            table.append([label, *times, f"{right:.1%}"])
        print_table(["Side", "Seconds answering", "With start-up", "Right"], table)
        if options.released:
            # An earlier release cannot read today's lorakit.json.
            plain = shutil.copytree(adapter, Path(folder, "plain"), ignore=lambda *_: ["lorakit.json", "run"])
            flags = ["--data", options.rows.absolute(), "--metrics", "exact_match", "--quantize", "int8"]
            before, now = evaluate(options.released, plain, flags), evaluate(HERE, adapter, flags)
            print(f"\neval in int8 on {len(rows)} rows: {now:.0f} s, {now / before:.2f} of {before:.0f} s.")


def in_process(side: Callable[[list[str]], Timed], prompts: list[str]) -> tuple[list[str], float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        began = time.perf_counter()
        return *pool.submit(side, prompts).result(), time.perf_counter() - began


def ours(adapter: Path, prompts: list[str]) -> Timed:
    import lorakit

    model = lorakit.load(adapter, quantize="auto", device="cpu")
    began = time.perf_counter()
    return [row["prediction"] for row in lorakit.predict(model, prompts).rows], time.perf_counter() - began


def stock(adapter: Path, limit: int, prompts: list[str]) -> Timed:
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).merge_and_unload()
    tokenizer, answers = AutoTokenizer.from_pretrained(adapter, padding_side="left"), []
    tokenizer.pad_token = tokenizer.eos_token
    began = time.perf_counter()
    for start in range(0, len(prompts), BATCH):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + BATCH]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(
            **inputs, max_new_tokens=limit, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers, time.perf_counter() - began


def llama_server(gguf: Path, limit: int, prompts: list[str]) -> Timed:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: str, tokens: int = limit) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": tokens}
        with direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    flags = f"--port {port} -np {BATCH} -c {BATCH * 256} -t {os.cpu_count()} --cache-ram 0 --offline".split()
    # The fastest of four sets of flags that were tried.
    flags += ["--kv-unified", "--top-k", "1", "--device", "none", "--no-op-offload"]
    with subprocess.Popen(["llama-server", "-m", gguf, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("a", 1)
                    break
                time.sleep(0.1)
            began = time.perf_counter()
            with ThreadPoolExecutor(BATCH) as pool:
                return list(pool.map(ask, prompts)), time.perf_counter() - began
        finally:
            server.terminate()


def evaluate(checkout: Path, adapter: Path, flags: list[Any]) -> float:
    """The whole command's seconds, after a run on a few rows has warmed its caches."""
    command = [sys.executable, "-P", "-m", "lorakit", "eval", adapter.absolute(), *flags]
    run = partial(subprocess.run, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
    with tempfile.TemporaryDirectory() as folder:
        few = Path(folder, "few.jsonl")
        few.write_bytes(b"\n".join(flags[1].read_bytes().splitlines()[:8]))
        run([*command, "--data", few, "--max_new_tokens", "2"], capture_output=True)
    began = time.perf_counter()
    run(command, stdout=sys.stderr)
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
