"""The server with one client and with sixteen, and its memory: python -m benchmarks.serving MODEL PROMPTS"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from openai import OpenAI

from benchmarks.studies import print_table
from lorakit.system.hardware import choose_hardware

CLIENTS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an adapter's folder")
    parser.add_argument("prompts", type=Path, help="JSON Lines")
    parser.add_argument("--column", default="prompt", help="the key that holds the prompt")
    parser.add_argument("--timed", type=int, default=160, help="requests on each side")
    parser.add_argument("--requests", type=int, default=2000, help="over which memory is watched")
    options = parser.parse_args()
    prompts = [json.loads(line)[options.column] for line in options.prompts.read_bytes().splitlines()]

    with serving(options.model) as (client, process):
        model = client.models.list().data[0].id

        def ask(prompt: str) -> tuple[str | None, int]:
            messages = [{"role": "user", "content": prompt}]
            answer = client.chat.completions.create(model=model, messages=messages, seed=0)
            return answer.choices[0].message.content, answer.usage.completion_tokens

        def timed(clients: int, asked: list[str]) -> tuple[list[tuple[str | None, int]], float]:
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                return list(pool.map(ask, asked)), time.perf_counter() - start

        sides = {clients: timed(clients, prompts[: options.timed]) for clients in (1, CLIENTS)}
        endless, part = itertools.cycle(prompts), options.requests // 4
        memory = [process.memory_info().rss]
        for _ in range(4):
            timed(CLIENTS, [*itertools.islice(endless, part)])
            memory.append(process.memory_info().rss)

    (alone, seconds_alone), (together, _) = sides.values()
    print(f"{model} on {choose_hardware('cpu').describe()}, with the clients on the same computer.\n")
    print_table(
        ["Clients", "Requests/s", "Tokens/s", "Ratio"],
        (
            [
                str(clients),
                f"{len(answers) / seconds:.1f}",
                f"{sum(tokens for _, tokens in answers) / seconds:.0f}",
                f"{seconds_alone / seconds:.2f}x",
            ]
            for clients, (answers, seconds) in sides.items()
        ),
    )
    equal = sum(first == second for first, second in zip(alone, together, strict=True))
    print(f"\nAnswers that are the same on both sides: {equal} of {len(alone)}.\n")
    print_table(
        ["Further requests", "RSS"],
        ([f"{n * part:,}", f"{rss / 2**20:,.0f} MiB"] for n, rss in enumerate(memory)),
    )


@contextmanager
def serving(model: str) -> Iterator[tuple[OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "lorakit", "serve", model, "--port", "0", "--api_key", "benchmark"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if url := re.search(r"http://\S+/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            yield OpenAI(base_url=url[0], api_key="benchmark", max_retries=0), psutil.Process(server.pid)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
