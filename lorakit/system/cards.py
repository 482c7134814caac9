"""Graphics cards, and the builds of torch that suit them. run.py reads this before anything is installed."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

_OLDEST, _OLDEST_IN_CUDA_13, _NEWEST_IN_CUDA_12_6 = (5, 0), (7, 5), (9, 0)
_INDEX = "https://download.pytorch.org/whl"
_DRIVERS = {"cu126": 528, "cu130": 580}
"""The oldest that each build runs on."""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver: int = 0
    """The major version, or 0 if it is not known."""

    @property
    def build(self) -> str | None:
        """The name of torch's build for it, if there is any."""
        if self.capability < _OLDEST:
            return None
        has_old_driver = 0 < self.driver < _DRIVERS["cu130"] and self.capability <= _NEWEST_IN_CUDA_12_6
        return "cu126" if self.capability < _OLDEST_IN_CUDA_13 or has_old_driver else "cu130"

    @property
    def remedy(self) -> str:
        if not self.build:
            return "No build of torch has code for so old a card."
        # The builds for CUDA 12.6 end with torch 2.14.
        torch = '"torch<2.15"' if self.build == "cu126" else "torch"
        command = f"python -m pip install --force-reinstall {torch} --index-url {_INDEX}/{self.build}"
        if 0 < self.driver < _DRIVERS[self.build]:
            return f"Update NVIDIA's driver to {_DRIVERS[self.build]} or later, and run: {command}"
        return f"Run: {command}"

    def has_code_in(self, architectures: Sequence[str]) -> bool:
        """Machine code runs within its generation, and the driver compiles PTX for any later card."""
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
            is_usable = kind == "compute" or int(major) == self.capability[0]
            if is_usable and (int(major), int(minor)) <= self.capability:
                return True
        return False


def nvidia_cards() -> list[Card]:
    """As the driver lists them, whatever torch can see. None if the user has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"^(.+), (\d+)\.(\d+), (\d+)", listed, re.MULTILINE)
    return [Card(name, (int(major), int(minor)), int(driver)) for name, major, minor, driver in rows]
