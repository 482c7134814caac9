"""This process among those that torchrun or accelerate started. Alone, every function is trivial."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce

from lorakit.errors import RunError, UserError

T = TypeVar("T")


def join(device: torch.device) -> None:
    launched_on_gpu = device.type == "cuda" and "LOCAL_RANK" in os.environ
    if launched_on_gpu and not (dist.is_nccl_available() or dist.is_initialized()):
        dist.init_process_group("gloo")  # torch for Windows has no NCCL.
    state = PartialState(cpu=device.type != "cuda")
    if state.num_processes > 1:
        atexit.register(state.destroy_process_group)
        if device.type == "mps":
            raise UserError("mps cannot be shared between processes. Run lorakit without torchrun.")


def rank() -> int:
    return PartialState().process_index


def count() -> int:
    return PartialState().num_processes


def total(*values: float) -> list[float]:
    """Each value, summed over the processes."""
    if count() == 1:
        return list(values)
    return reduce(torch.tensor(values, dtype=torch.float64, device=PartialState().device), "sum").tolist()


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    return gather_object([value]) if count() > 1 else [value]


def on_first(work: Callable[[], T]) -> T:
    """Once all have arrived, the first process does the work. All get its result, or its error."""
    if count() == 1:
        return work()
    PartialState().wait_for_everyone()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UserError, RunError) as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return result
