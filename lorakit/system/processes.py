"""This process among those that torchrun or accelerate started. Alone, every method is trivial."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lorakit.errors import RunError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def any(self, *flags: bool) -> list[bool]:
        return [total > 0 for total in self.sum(*flags)]

    def on_first(self, work: Callable[[], T]) -> T:
        """Once all have arrived, the first process does the work. All get its result, or its error."""
        if self.count == 1:
            return work()
        self.sum(0)
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (UserError, RunError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


@contextmanager
def joined(device: torch.device) -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(device)
        return
    if device.type == "mps":
        raise UserError("mps cannot be shared between processes. Run lorakit without torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if started_here := not dist.is_initialized():
        # torch for Windows has no NCCL.
        dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield Processes(device, dist.get_rank(), dist.get_world_size())
    finally:
        if started_here:
            dist.destroy_process_group()
