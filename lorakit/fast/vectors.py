"""Vectors of floats for numba, in portable LLVM. One may be wider than a register: LLVM splits it."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lorakit.fast.compiler import CPU

ROWS, COLUMNS, LANES = 6, CPU.columns, CPU.lanes
"""A matmul's innermost loop works out a tile of so many rows and columns, in registers of so many floats."""
I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORED = {
    types.float32: F32,
    types.uint16: ir.HalfType(),
    types.int16: I16,
    types.int8: I8,
    types.int32: I32,
}
_WHOLE = 1.5 * 2**23
"""Floats of this size are whole. So adding it rounds, and leaves the integer in the lowest bits."""


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.lanes))


class Emitter:
    """LLVM's builder, with shorthand for vectors and for numba's arrays."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def call(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, values, **options)

    def math(self, name: str, *values: Any) -> Any:
        return self.call(f"{name}.v{values[0].type.count}f32", values[0].type, *values)

    def shuffle(self, vector: Any, order: Iterable[int], second: Any = None) -> Any:
        lanes = list(order)
        return self.shuffle_vector(
            vector, second or vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        )

    def splat(self, value: Any, lanes: int) -> Any:
        first = self.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
        return self.shuffle(first, [0] * lanes)

    def address(self, kind: Any, array: Any, *index: Any) -> Any:
        """The last dimension is taken to be contiguous."""
        parts = self.context.make_array(kind)(self.context, self.builder, array)
        first = self.bitcast(parts.data, I8.as_pointer())
        for position, stride in zip(
            index[:-1], cgutils.unpack_tuple(self.builder, parts.strides), strict=False
        ):
            first = self.gep(first, [self.mul(position, stride)])
        return self.gep(self.bitcast(first, parts.data.type), [index[-1]])

    def read(self, address: Any, element: Any, lanes: int) -> Any:
        return self.load(self.bitcast(address, ir.VectorType(element, lanes).as_pointer()), align=1)

    def write(self, address: Any, vector: Any) -> None:
        self.store(vector, self.bitcast(address, vector.type.as_pointer()), align=1)

    def read_floats(self, address: Any, dtype: Any, lanes: int) -> Any:
        stored, floats = self.read(address, _STORED[dtype], lanes), ir.VectorType(F32, lanes)
        if dtype == types.float32:
            return stored
        if dtype == types.int16:  # bf16 is the upper half of a float.
            bits = self.zext(stored, ir.VectorType(I32, lanes))
            return self.bitcast(self.shl(bits, constant(bits, 16)), floats)
        return self.fpext(stored, floats) if dtype == types.uint16 else self.sitofp(stored, floats)

    def prefetch(self, address: Any) -> None:
        """It never faults, so it may look past an array's end."""
        self.call(
            "prefetch.p0", ir.VoidType(), self.bitcast(address, I8.as_pointer()), I32(0), I32(3), I32(1)
        )

    def plus(self, index: Any, count: int) -> Any:
        return self.add(index, index.type(count))

    def indices(self, kind: Any, index: Any) -> list[Any]:
        is_tuple = isinstance(kind, types.BaseTuple)
        pairs = (
            zip(kind, cgutils.unpack_tuple(self.builder, index), strict=True) if is_tuple else [(kind, index)]
        )
        return [self.context.cast(self.builder, value, source, types.intp) for source, value in pairs]


def emitting(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function of an Emitter and the arguments' values, as numba's code generator."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(Emitter(context, builder), *values)
        return context.get_dummy_value() if result is None else result

    return generate


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """So many numbers from array[index] on, as floats."""

    def emit(e: Emitter, values: Any, at: Any, _: Any) -> Any:
        return e.read_floats(
            e.address(array, values, *e.indices(index, at)), array.dtype, lanes.literal_value
        )

    return Vector(lanes.literal_value)(array, index, lanes), emitting(emit)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Rounds to the array's type."""

    def emit(e: Emitter, values: Any, at: Any, v: Any) -> None:
        stored = ir.VectorType(_STORED[array.dtype], vector.lanes)
        if array.dtype == types.int8:
            v = e.trunc(e.bitcast(e.fadd(v, constant(v, _WHOLE)), ir.VectorType(I32, vector.lanes)), stored)
        elif array.dtype == types.uint16:
            v = e.fptrunc(v, stored)
        elif array.dtype == types.int16:
            bits = e.bitcast(v, ir.VectorType(I32, vector.lanes))
            rounded = e.select(e.fcmp_ordered("ord", v, v), e.add(bits, constant(bits, 2**15)), bits)
            v = e.trunc(e.lshr(rounded, constant(bits, 16)), stored)
        e.write(e.address(array, values, *e.indices(index, at)), v)

    return types.none(array, index, vector), emitting(emit)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(e: Emitter, values: Any, at: Any) -> None:
        e.prefetch(e.address(array, values, *e.indices(index, at)))

    return types.none(array, index), emitting(emit)


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    return Vector(count)(types.float32, lanes), emitting(lambda e, v, _: e.splat(v, count))


def _elementwise(emit: Callable[..., Any]) -> Any:
    """The second operand may be a scalar."""

    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        if isinstance(y, Vector):
            return x(x, y), emitting(emit)
        return x(x, types.float32), emitting(lambda e, v, scalar: emit(e, v, e.splat(scalar, x.lanes)))

    return apply


def _define(symbol: Any, name: str) -> None:
    apply = _elementwise(lambda e, x, y: getattr(e, name)(x, y, flags=["contract"]))
    overload(symbol, inline="never")(
        lambda x, y: (lambda x, y: apply(x, y)) if isinstance(x, Vector) else None
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
larger = _elementwise(lambda e, x, y: e.select(e.fcmp_ordered(">", x, y), x, y))
smaller = _elementwise(lambda e, x, y: e.select(e.fcmp_ordered("<", x, y), x, y))


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    return vector(vector), emitting(lambda e, v: e.math("fabs", v))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    name = f"vector.reduce.fadd.v{vector.lanes}f32"
    return types.float32(vector), emitting(lambda e, v: e.call(name, F32, F32(0), v, fastmath=["reassoc"]))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    name = f"vector.reduce.fmax.v{vector.lanes}f32"
    return types.float32(vector), emitting(lambda e, v: e.call(name, F32, v, fastmath=["nnan"]))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For arguments up to 80, within 3e-7. Below -40 it is zero, as denormal floats would be slow."""

    def emit(e: Emitter, x: Any) -> Any:
        # x = n * ln 2 + rest, with ln 2 in two parts so that nothing is lost.
        shifted = e.math("fma", x, constant(x, 1.442695041), constant(x, _WHOLE + 127))
        n = e.fsub(shifted, constant(x, _WHOLE + 127))
        rest = e.math("fma", n, constant(x, 2.12194440e-4), e.math("fma", n, constant(x, -0.693359375), x))
        series = constant(x, 1 / 720)
        for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
            series = e.math("fma", series, rest, constant(x, coefficient))
        bits = e.bitcast(shifted, ir.VectorType(I32, vector.lanes))
        result = e.fmul(series, e.bitcast(e.shl(bits, constant(bits, 23)), x.type))
        return e.select(e.fcmp_ordered("<", x, constant(x, -40)), constant(x, 0), result)

    return vector(vector), emitting(emit)


@intrinsic
def transpose_floats(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Eight floats from each of eight places along the source's first dimension, as the target's columns."""

    def emit(e: Emitter, target_: Any, to_: Any, source_: Any, at_: Any) -> None:
        (first, *rest), (row, column) = e.indices(at, at_), e.indices(to, to_)
        rows = [e.read(e.address(source, source_, e.plus(first, i), *rest), F32, 8) for i in range(8)]
        for bit in (1, 2, 4):  # Swaps that bit between the row's number and the lane's.
            low = [lane ^ bit | 8 if lane & bit else lane for lane in range(8)]
            high = [lane | 8 if lane & bit else lane ^ bit for lane in range(8)]
            rows = [e.shuffle(rows[i & ~bit], high if i & bit else low, rows[i | bit]) for i in range(8)]
        for i, lanes in enumerate(rows):
            e.write(e.address(target, target_, e.plus(row, i), column), lanes)

    return types.none(target, to, source, at), emitting(emit)


@intrinsic
def any_above(_: Any, vector: Any, limits: Any) -> Any:
    def emit(e: Emitter, x: Any, y: Any) -> Any:
        mask = ir.IntType(vector.lanes)
        return e.icmp_unsigned("!=", e.bitcast(e.fcmp_ordered(">", x, y), mask), mask(0))

    return types.boolean(vector, limits), emitting(emit)


@intrinsic(prefer_literal=True)
def float_tile(
    _: Any, out: Any, a: Any, b: Any, corner: Any, span: Any, rows: Any, columns: Any, adds: Any
) -> Any:
    """The tile of a[:, span] @ b[span] at `corner`, stored in `out` or added to it. `a` may be transposed."""

    def emit(e: Emitter, out_: Any, a_: Any, b_: Any, corner_: Any, span_: Any, *_: Any) -> None:
        (i, j), (start, stop) = e.indices(corner, corner_), e.indices(span, span_)
        places = [
            (row, column)
            for row in range(rows.literal_value)
            for column in range(0, columns.literal_value, LANES)
        ]
        targets = {(r, c): e.address(out, out_, e.plus(i, r), e.plus(j, c)) for r, c in places}
        zero = ir.Constant(ir.VectorType(F32, LANES), None)
        sums = {
            place: cgutils.alloca_once_value(
                e.builder, e.read(target, F32, LANES) if adds.literal_value else zero
            )
            for place, target in targets.items()
        }
        left = e.context.make_array(a)(e.context, e.builder, a_)
        with cgutils.for_range(e.builder, stop, start) as loop:
            right = {
                c: e.read_floats(e.address(b, b_, loop.index, e.plus(j, c)), b.dtype, LANES)
                for r, c in places
                if not r
            }
            for r, c in places:
                if not c:
                    address = cgutils.get_item_pointer(
                        e.context, e.builder, a, left, [e.plus(i, r), loop.index]
                    )
                    factor = e.splat(e.load(address), LANES)
                e.store(e.math("fma", factor, right[c], e.load(sums[r, c])), sums[r, c])
        for place, target in targets.items():
            e.write(target, e.load(sums[place]))

    return types.none(out, a, b, corner, span, rows, columns, adds), emitting(emit)
