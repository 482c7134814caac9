"""How preparing data scales: time and peak memory for 22 MB and 220 MB, cold and from the cache.

    python benchmarks/prepare.py [--text FILE] [--megabytes 22] [--released FOLDER]

Each measurement is a process of its own. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

MAX_PEAK_MIB = 1536
MAX_SCALING = 12
MAX_CACHED_SHARE = 0.25


def sample_lines(text: Path | None) -> list[str]:
    """The lines of a file, or of the English documentation that comes with Python."""
    path = text or Path(sysconfig.get_path("stdlib")) / "pydoc_data" / "topics.py"
    return path.read_text(encoding="utf-8").splitlines()


def write_text(path: Path, lines: list[str], megabytes: int, line_end: str) -> None:
    """Shuffled again and again, so that no block repeats."""
    shuffle, written = random.Random(0).shuffle, 0
    with path.open("wb") as file:
        while written < megabytes * 10**6:
            shuffle(lines)
            text = line_end.join(lines) + line_end
            written += file.write(text[: megabytes * 10**6 - written].encode())


def prepare_once(path: str, model: str) -> None:
    """Through `preview`, which every release has. The libraries are imported before the clock starts."""
    import datasets  # noqa: F401
    from transformers import AutoTokenizer

    import lorakit

    AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    result = lorakit.preview(model={"name": model}, data={"train": path, "format": "text"})
    print(json.dumps({"seconds": time.perf_counter() - start, "peak": peak_mib(), "tokens": result.tokens}))


def peak_mib() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(
    name: str, path: Path, model: str, checkout: Path = Path(__file__).parents[1]
) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "--model", model, "--once", str(path)]
    environment = os.environ | {"LORAKIT_CACHE": str(path.parent / "cache"), "PYTHONPATH": str(checkout)}
    start = time.perf_counter()
    result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    result["process"] = time.perf_counter() - start
    row = "| {name} | {tokens:,} | {seconds:.1f} s | {process:.1f} s | {peak:,.0f} MiB |"
    print(row.format(name=name, **result), flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="a UTF-8 file whose lines make up the data")
    parser.add_argument(
        "--megabytes", type=int, default=22, help="the small size; the large one is ten times it"
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer to use")
    parser.add_argument(
        "--released", type=Path, help="only compare the large size with that checkout of lorakit"
    )
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        prepare_once(options.once, options.model)
        return 0

    lines, small, large = sample_lines(options.text), options.megabytes, 10 * options.megabytes
    print("| Data | Training tokens | Preparing | Whole process | Peak memory |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.txt"
        if options.released:
            write_text(path, lines, large, "\n")
            measure(f"{large} MB, released", path, options.model, options.released.absolute())
            shutil.rmtree(path.parent / "cache")
            measure(f"{large} MB", path, options.model)
            return 0
        write_text(path, lines, small, "\n")
        base = measure(f"{small} MB", path, options.model)
        write_text(path, lines, large, "\n")
        cold = measure(f"{large} MB", path, options.model)
        cached = measure(f"{large} MB, again", path, options.model)
        write_text(path, lines, large, " ")
        one_line = measure(f"{large} MB in one line", path, options.model)

    checks = [
        ("peak MiB", max(run["peak"] for run in (cold, cached, one_line)), MAX_PEAK_MIB),
        (
            "time for ten times the data",
            max(cold["seconds"], one_line["seconds"]) / base["seconds"],
            MAX_SCALING,
        ),
        ("second process over first", cached["process"] / cold["process"], MAX_CACHED_SHARE),
    ]
    for name, value, limit in checks:
        print(f"{name}: {value:,.2f} (at most {limit:,}){'' if value <= limit else ' MISSED'}")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
