"""Random sequences of the writing commands, with --overwrite, kills and outputs that clash."""

import os
import random
import re
import shutil
from collections import Counter
from contextlib import contextmanager

import pytest

import lorakit
from lorakit import UserError

SEEDS = int(os.environ.get("SEQUENCES", "1"))
"""Set it higher after a change to how folders are written."""
COMMANDS = 35
OUTPUTS = [*"aabbccd", "a/run", "a/run/checkpoint-4", "b/run/checkpoint-1", "b/run.new", "a/run/copy"]
MAY_REPLACE = {
    "fit": {"fit", "merge", "mix", "share"},
    "merge": {"merge", "mix"},
    "mix": {"merge", "mix"},
    "share": {"share"},
}


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes, root):
    """From then on nothing below `root` is renamed or removed, so no clean-up runs either."""

    def guarded(real):
        def change(path, *arguments, **options):
            nonlocal changes
            if str(path).startswith(str(root)) or (changes < 0 and options.get("dir_fd")):
                changes -= 1
                if changes < 0:
                    raise Killed
            return real(path, *arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


def stored(root):
    """The weights and the user's notes, by path. What is only staged is nobody's yet."""
    files = (path for pattern in ("*.safetensors*", "*.gguf*", "*.note") for path in root.rglob(pattern))
    return {
        path: path.read_bytes()
        for path in files
        if not re.search("staging|incoming", str(path.relative_to(root)))
    }


def run(work, command, source, output, variant, overwrite):
    if command == "fit":
        work.fit(output, overwrite=overwrite, train={"max_steps": 1, "seed": variant})
    elif command == "merge":
        lorakit.merge(source, output=output, overwrite=overwrite, format=("hf", "gguf")[variant % 2])
    elif command == "mix":
        lorakit.mix({source: 1 + variant}, output=output, overwrite=overwrite)
    else:
        lorakit.share(source, output=output, overwrite=overwrite)


def home(path):
    return re.sub(r"(\.\d+)?\.bak|(?<=run)\.new", "", str(path))


def is_named(path, maker, command, output):
    """Whether the command, with --overwrite, is the user's word that this file may go."""
    if path.suffix not in (".safetensors", ".gguf"):
        return False
    if path.with_name("run_state.json").exists():
        return command == "fit" and path.parents[2] == output
    return path.parent == output and maker in MAY_REPLACE[command]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_weights_are_lost_that_were_not_named(work, trained, seed):
    rng, root, outcomes = random.Random(seed), work.folder / "outputs", Counter()
    shutil.copytree(trained.output, root / "a")
    makers, named, again = dict.fromkeys(stored(root), "fit"), set(), None
    lorakit.share(trained.output, output=root / "c")
    makers[root / "c/adapter_model.safetensors"] = "share"
    for number in range(COMMANDS):
        folder = rng.choice(
            sorted(
                path
                for path in root.rglob("*")
                if path.is_dir() and not re.search("staging|incoming", str(path))
            )
        )
        if rng.random() < 0.3:
            (folder / f"{number}.note").write_text(f"note {number}")
        sources = [
            trained.output,
            trained.output,
            *sorted(path.parent for path in root.glob("*/adapter_model.*s")),
        ]
        call = again or (
            rng.choice(["fit", "fit", "merge", "mix", "share"]),
            rng.choice(sources),
            root / rng.choice(OUTPUTS),
            rng.randrange(3),
            rng.random() < 0.7,
        )
        command, _, output, _, overwrite = call
        before, was_cut_off = stored(root), (output / ".lorakit-incoming").exists()
        may_go = {each for each in before.items() if is_named(each[0], makers.get(each[0]), command, output)}
        try:
            with killed_after(rng.randrange(25) if not again and rng.random() < 0.5 else 10**6, root):
                run(work, *call)
            outcome = "done"
        except UserError as error:
            outcome = "refused"
            # The command that was killed must work when it is run again, if it has anything left to do.
            assert not again or re.search("already holds|never replaces|other files|another run", str(error))
        except Killed:
            outcome = "killed"
        outcomes[outcome] += 1

        # The word holds after a kill, when another command may finish the replacement.
        if outcome != "refused" and (overwrite or was_cut_off):
            named |= may_go
        after = stored(root)
        for path, content in before.items():
            # It may be renamed to .bak, or move with its run. A copy in a checkpoint does not count.
            is_there = content in (each for place, each in after.items() if home(place) == home(path))
            assert is_there or (path, content) in named, (path, call)
        earlier = {content: makers.get(path) for path, content in before.items() if path not in after}
        makers |= {
            path: earlier.get(each, command) for path, each in after.items() if before.get(path) != each
        }
        if outcome == "done":
            assert not (output / ".lorakit-incoming").exists() and (output / "lorakit.json").exists()
        again = call if outcome == "killed" and rng.random() < 0.5 else None
    assert outcomes.keys() == {"done", "refused", "killed"}
