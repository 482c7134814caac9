"""Sets up .venv and runs the demo or the tests in it: python run.py demo, python run.py test"""

import argparse
import os
import re
import runpy
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTEST = ["pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
TASKS = {"demo": ["lorakit", "fit", "recipes/demo.yaml", "--overwrite"], "test": PYTEST, "setup": []}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to lorakit or to pytest.")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--extra", action="append", default=[], help="to install as well, such as gguf")
    parser.add_argument(
        "--versions",
        choices=["oldest", "newest"],
        help="those that pyproject.toml allows, in a folder of their own. Default: constraints.txt",
    )
    options, rest = parser.parse_known_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is the one that an older Python may run)
        sys.exit(f"lorakit needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if rest and not TASKS[options.task]:
        parser.error(f"setup does not take {' '.join(rest)}")
    os.chdir(ROOT)
    python = set_up(["dev"] * (options.task == "test") + options.extra, options.versions)
    if not TASKS[options.task]:
        return 0
    with subprocess.Popen([python, "-m", *TASKS[options.task], *rest]) as task:
        while True:
            try:
                return task.wait()
            except KeyboardInterrupt:
                pass  # The task gets the same Ctrl-C, and saves before it stops.


def set_up(extras: "list[str]", versions: "str | None") -> Path:
    folder = ROOT / (f".venv-{versions}" if versions else ".venv")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamps = [folder / f".{extra}" for extra in extras or ["core"]]
    changed = max(Path(name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    is_fresh = all(stamp.exists() and stamp.stat().st_mtime >= changed for stamp in stamps)
    build = torch_build()
    misses_the_card = build.startswith("cu") and has_torch_for_cpu(folder)
    if is_fresh and not misses_the_card and versions != "newest":
        return python

    print(f"Installing lorakit into {folder.name}. The first time, this takes some minutes.", flush=True)
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    wanted = ["--editable", f".[{','.join(extras)}]" if extras else "."]
    if versions == "oldest":
        (folder / "oldest.txt").write_text(lower_bounds())
        wanted += ["--constraint", f"{folder.name}/oldest.txt"]
    else:
        wanted += ["--upgrade"] if versions else ["--constraint", "constraints.txt"]
    pip = [python, "-m", "pip", "install", "--quiet"]
    with_uv = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python, "--torch-backend", build]
    with_uv += ["--reinstall-package", "torch"] * misses_the_card
    if subprocess.call([*pip, "uv"]) or subprocess.call([*with_uv, *wanted]):
        # pip's default build is for CUDA 13 on Linux, and for the CPU elsewhere.
        if misses_the_card or (build.startswith("cu") and (sys.platform, build) != ("linux", "cu130")):
            sys.exit(
                f"The build of torch for your graphics card ({build}) could not be installed: see above. "
                "Run this again, or set CUDA_VISIBLE_DEVICES=-1 to do without the card."
            )
        print("uv failed, as it says above. Trying pip, with its default build of torch.", flush=True)
        if subprocess.call([*pip, *wanted]):
            sys.exit("pip failed. docs/install.md lists the platforms that have no wheels.")
    for stamp in stamps:
        stamp.touch()
    return python


def torch_build() -> str:
    """uv goes by the driver alone, and would give an old card a build that has no code for it."""
    cards = runpy.run_path("lorakit/system/cards.py")["nvidia_cards"]()
    return (cards[0].build or "cpu") if cards else "auto"


def has_torch_for_cpu(folder: Path) -> bool:
    """An installer would keep it, as its version is right."""
    files = [*folder.glob("*/site-packages/torch/version.py"), *folder.glob("lib/*/*/torch/version.py")]
    return any(not runpy.run_path(str(file))["cuda"] for file in files)


def lower_bounds() -> str:
    bounds = re.findall(r'"([\w.-]+)(?:\[\w+\])?>=([\d.]+)', Path("pyproject.toml").read_text())
    return "".join(f"{name}=={version}\n" for name, version in bounds if name != "setuptools")


if __name__ == "__main__":
    sys.exit(main())
