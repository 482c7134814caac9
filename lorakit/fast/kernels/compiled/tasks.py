"""Sharing out a loop. Each thread claims one task after another, so a slow core holds up no fast one.

No result may depend on who takes which task: a run must repeat bit for bit.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from lorakit.fast.kernels.compiled.compiler import Array, allocator


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@register_model(_Claims)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: _Claims) -> None:
        fields = [("next", types.CPointer(types.int64)), ("stop", types.int64), ("step", types.int64)]
        super().__init__(manager, kind, fields)


@allocator
def new_tasks() -> Array:
    return np.zeros(1, np.int64)


@allocator
def scratch(rows: int, columns: int, dtype: Any) -> Array:
    """Zeros for one thread's use. They start on a cache line, so that no vector lies across two."""
    spare = np.zeros(rows * columns + 64, dtype)
    first = -np.int64(spare.ctypes.data) % 64 // spare.itemsize
    return spare[first : first + rows * columns].reshape(rows, columns)


@intrinsic
def claimed(_: Any, tasks: Any, stop: Any, step: Any) -> Any:
    """Iterates over what this thread gets of range(0, stop, step)."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = context.make_array(tasks)(context, builder, values[0]).data
        return cgutils.make_anonymous_struct(builder, [counter, *values[1:]])

    return _Claims()(tasks, types.int64, types.int64), emit


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    counter, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    task = builder.atomic_rmw("add", counter, step, "monotonic")
    result.set_valid(builder.icmp_signed("<", task, stop))
    result.yield_(task)
