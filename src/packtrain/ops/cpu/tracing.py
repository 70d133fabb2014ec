"""Defines the embedded language in which the CPU kernels are written, and traces it to LLVM IR.

A kernel's Python function runs once, and each operation on a `Value` emits an instruction. Python's own `if` and
`range` are therefore evaluated at compile time, while `emit_if` and `emit_range` are evaluated at run time. Vectors are
explicit and may have any number of lanes, because LLVM splits them to fit the CPU's registers. With no loops to
vectorize and no types to infer, a kernel compiles in a fraction of a second.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

FLOAT = ir.FloatType()
INDEX = ir.IntType(64)
INT = ir.IntType(32)
POINTER = ir.PointerType()
current_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


# A run-time value or a compile-time constant.
type Operand = Value | float


def _build_operator(
    float_instruction: str, integer_instruction: str, *comparison: str, swap: bool = False
) -> Callable[["Value", Operand], "Value"]:
    """Return a binary operator method that emits the instruction for its operands' type. `swap` reverses them."""

    def apply_operator(self: "Value", other: Operand) -> "Value":
        # Every address is a sum of products, and most of their terms are identities that need no instruction.
        if isinstance(other, int | float) and (integer_instruction, other) in (("add", 0), ("mul", 1)):
            return self
        left, right = _unify_types(self, other)
        if swap:
            left, right = right, left
        name = float_instruction if _get_element_type(left.type) == FLOAT else integer_instruction
        return Value(getattr(current_builder.get(), name)(*comparison, left, right))

    return apply_operator


class Value:
    """A run-time scalar or vector. A scalar that is combined with a vector is broadcast to the vector's type."""

    def __init__(self, ir_value: ir.Value) -> None:
        self.ir_value = ir_value

    __add__ = __radd__ = _build_operator("fadd", "add")
    __mul__ = __rmul__ = _build_operator("fmul", "mul")
    __sub__ = _build_operator("fsub", "sub")
    __rsub__ = _build_operator("fsub", "sub", swap=True)
    __truediv__ = _build_operator("fdiv", "")
    __rtruediv__ = _build_operator("fdiv", "", swap=True)
    __floordiv__ = _build_operator("", "sdiv")
    __mod__ = _build_operator("", "srem")
    __and__ = _build_operator("", "and_")
    __or__ = _build_operator("", "or_")
    __xor__ = _build_operator("", "xor")
    __lshift__ = _build_operator("", "shl")
    __rshift__ = _build_operator("", "lshr")
    __lt__ = _build_operator("fcmp_ordered", "icmp_signed", "<")
    __le__ = _build_operator("fcmp_ordered", "icmp_signed", "<=")
    __gt__ = _build_operator("fcmp_ordered", "icmp_signed", ">")
    __ge__ = _build_operator("fcmp_ordered", "icmp_signed", ">=")
    __eq__ = _build_operator("fcmp_ordered", "icmp_signed", "==")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value at compile time. Use emit_if or select_value.")

    def convert_type(self, instruction: str, element_type: ir.Type) -> "Value":
        """Convert each lane to `element_type` with an LLVM cast `instruction`, such as `sitofp` or `bitcast`."""
        lane_count = getattr(self.ir_value.type, "count", 0)
        result_type = ir.VectorType(element_type, lane_count) if lane_count else element_type
        return Value(getattr(current_builder.get(), instruction)(self.ir_value, result_type))


def _get_element_type(ir_type: ir.Type) -> ir.Type:
    return ir_type.element if isinstance(ir_type, ir.VectorType) else ir_type


def _coerce_value(value: Operand, ir_type: ir.Type) -> ir.Value:
    """Return `value` as `ir_type`, by creating a constant, truncating an integer or broadcasting a scalar."""
    if not isinstance(value, Value):
        return ir_type(value)
    ir_value = value.ir_value
    ir_builder = current_builder.get()
    if ir_value.type == ir_type:
        return ir_value
    if not isinstance(ir_type, ir.VectorType):
        return ir_builder.trunc(ir_value, ir_type)
    vector = ir_builder.insert_element(ir_type(None), _coerce_value(value, ir_type.element), INT(0))
    return ir_builder.shuffle_vector(vector, vector, ir.VectorType(INT, ir_type.count)(None))


def _unify_types(*values: Operand) -> list[ir.Value]:
    """Coerce `values` to the type of the first vector, or else of the first `Value`, or else to `INDEX`."""
    ir_types = [value.ir_value.type for value in values if isinstance(value, Value)] or [INDEX]
    common_type = max(ir_types, key=lambda ir_type: isinstance(ir_type, ir.VectorType))
    return [_coerce_value(value, common_type) for value in values]


def broadcast_float(value: Operand, lane_count: int) -> Value:
    return Value(_coerce_value(value, ir.VectorType(FLOAT, lane_count)))


def get_lane_indices(lane_count: int) -> Value:
    return Value(ir.VectorType(INT, lane_count)(list(range(lane_count))))


def shuffle_lanes(first: Value, second: Value, lane_indices: list[int]) -> Value:
    """Return the lanes at `lane_indices` of the concatenation of `first` and `second`."""
    mask = ir.VectorType(INT, len(lane_indices))(lane_indices)
    return Value(current_builder.get().shuffle_vector(first.ir_value, second.ir_value, mask))


def select_value(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(current_builder.get().select(condition.ir_value, *_unify_types(if_true, if_false)))


def _emit_call(name: str, overload_type: ir.Type, result_type: ir.Type, arguments: list[ir.Value]) -> Value:
    """Emit a call to the overload of the intrinsic `llvm.<name>` for `overload_type`."""
    ir_builder = current_builder.get()
    lane_count = getattr(overload_type, "count", 0)
    vector_prefix = f"v{lane_count}" if lane_count else ""
    full_name = f"llvm.{name}.{vector_prefix}{_get_element_type(overload_type).intrinsic_name}"
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = ir_builder.module.globals.get(full_name) or ir.Function(ir_builder.module, signature, full_name)
    return Value(ir_builder.call(function, arguments))


def call_intrinsic(name: str, *values: Operand) -> Value:
    """Emit a call to an LLVM intrinsic whose arguments and result have one type, such as `sqrt` or `smin`."""
    arguments = _unify_types(*values)
    return _emit_call(name, arguments[0].type, arguments[0].type, arguments)


def reduce_lanes(name: str, vector: Value) -> Value:
    """Reduce the lanes of `vector` to a scalar with the operation `name`, such as `fadd` or `or`."""
    vector_type = vector.ir_value.type
    # Only the floating-point sum takes an initial value.
    arguments = [FLOAT(0), vector.ir_value] if name == "fadd" else [vector.ir_value]
    result = _emit_call(f"vector.reduce.{name}", vector_type, vector_type.element, arguments)
    if name == "fadd":
        result.ir_value.fastmath.add("reassoc")
    return result


def _allocate_stack(ir_type: ir.Type, count: int = 1) -> ir.Value:
    ir_builder = current_builder.get()
    with ir_builder.goto_entry_block():
        pointer = ir_builder.alloca(ir_type, count)
    pointer.align = 64
    pointer.type = POINTER
    return pointer


class Variable:
    """A mutable stack slot, for a value that a loop or a branch assigns."""

    def __init__(self, initial_value: Operand) -> None:
        self._pointer = _allocate_stack(_unify_types(initial_value)[0].type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        return Value(current_builder.get().load(self._pointer, typ=self._pointer.allocated_type, align=64))

    @value.setter
    def value(self, new_value: Operand) -> None:
        current_builder.get().store(_coerce_value(new_value, self._pointer.allocated_type), self._pointer, align=64)


class Array:
    """A strided view of memory whose last axis is contiguous. Accesses are not bounds-checked.

    The entries of `shape` are `Value`s for a kernel's argument, and Python integers for a local array.
    """

    def __init__(
        self, pointer: ir.Value, element_type: ir.Type, shape: Sequence[Any], strides: Sequence[Value | int]
    ) -> None:
        self.pointer = pointer
        self.element_type = element_type
        self.shape = shape
        self.strides = strides

    @classmethod
    def allocate_local(cls, *shape: int, element_type: ir.Type = FLOAT) -> "Array":
        """Allocate an uninitialized array on the thread's stack."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(_allocate_stack(element_type, math.prod(shape)), element_type, list(shape), strides)

    def to_transposed(self) -> "Array":
        """Return a transposed view. Its last axis is not contiguous, so it supports only scalar access."""
        return Array(self.pointer, self.element_type, self.shape[::-1], self.strides[::-1])

    def get_view(self, *index: Operand) -> "Array":
        """Return a view with the same shape and strides whose origin is at `index`."""
        (offset,) = _unify_types(
            sum(coordinate * stride for coordinate, stride in zip(index, self.strides, strict=False))
        )
        pointer = current_builder.get().gep(self.pointer, [offset], source_etype=self.element_type)
        return Array(pointer, self.element_type, self.shape, self.strides)

    def get_subarray(self, index: Operand) -> "Array":
        """Return the view at `index` of the first axis, without that axis."""
        return Array(self.get_view(index).pointer, self.element_type, self.shape[1:], self.strides[1:])

    def load_scalar(self, *index: Operand) -> Value:
        loaded = current_builder.get().load(self.get_view(*index).pointer, typ=self.element_type)
        return Value(loaded if self.element_type == FLOAT else current_builder.get().sext(loaded, INDEX))

    def store_value(self, value: Operand) -> None:
        """Store a scalar to the first element, or a vector to as many elements as it has lanes."""
        if isinstance(value, Value) and isinstance(value.ir_value.type, ir.VectorType):
            ir_value = value.ir_value
        else:
            ir_value = _coerce_value(value, self.element_type)
        current_builder.get().store(ir_value, self.pointer, align=1)

    def load_vector(self, lane_count: int, valid_count: Operand | None = None) -> Value:
        """Load the first `lane_count` elements. Lanes from `valid_count` on are not read, and are zero."""
        vector_type = ir.VectorType(self.element_type, lane_count)
        if valid_count is None:
            return Value(current_builder.get().load(self.pointer, align=1, typ=vector_type))
        mask = get_lane_indices(lane_count) < valid_count
        arguments = [self.pointer, INT(1), mask.ir_value, vector_type(None)]
        return _emit_call("masked.load", vector_type, vector_type, arguments)

    def store_masked(self, vector: Value, valid_count: Operand) -> None:
        """Store the first `valid_count` lanes of `vector`."""
        vector_type = vector.ir_value.type
        mask = get_lane_indices(vector_type.count) < valid_count
        _emit_call("masked.store", vector_type, ir.VoidType(), [vector.ir_value, self.pointer, INT(1), mask.ir_value])

    def prefetch_line(self) -> None:
        """Prefetch the cache line of the first element. The address need not be valid."""
        ir_builder = current_builder.get()
        argument_types = [POINTER, INT, INT, INT]
        function = ir_builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), argument_types)
        )
        ir_builder.call(function, [self.pointer, INT(0), INT(3), INT(1)])


def emit_if(condition: Value) -> AbstractContextManager[object]:
    """Return a context manager whose body runs only if `condition` is true at run time."""
    return current_builder.get().if_then(condition.ir_value)


def emit_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a run-time while loop, which is written `for _ in emit_while(lambda: ...)`."""
    ir_builder = current_builder.get()
    condition_block, body_block, exit_block = (ir_builder.append_basic_block() for _ in range(3))
    ir_builder.branch(condition_block)
    ir_builder.position_at_end(condition_block)
    ir_builder.cbranch(condition().ir_value, body_block, exit_block)
    ir_builder.position_at_end(body_block)
    yield
    ir_builder.branch(condition_block)
    ir_builder.position_at_end(exit_block)


def emit_range(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Emit a run-time loop over `range(start, stop, step)`. `step` must be positive."""
    index = Variable(start)
    for _ in emit_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def emit_task_range(task: Value, size: int, total: Value, step: int = 1) -> Iterator[Value]:
    """Emit a run-time loop over the `size` indices of `range(total)` that belong to `task`."""
    return emit_range(task * size, call_intrinsic("smin", (task + 1) * size, total), step)
