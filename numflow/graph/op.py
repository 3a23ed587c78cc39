"""`Op`, the record that defines an op, and the registry that every op joins when it is defined.

Nodes refer to their op, so this module cannot name `Tensor`: the rules take and return `Any`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numflow.graph.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from numflow.graph.shapes import Mismatch, Shape

REGISTRY: dict[str, Op] = {}
RESULT = "result"  # The attribute that says which of an op's several results a node is.

# Checks an attribute's JSON value against the node's inputs, and returns the attribute.
Parser = Callable[[Any, Sequence[Any]], Any]

_FLOATS, _INTEGERS = (FLOAT32, FLOAT64), (INT32, INT64, UINT8)
DTYPE_SETS: dict[str, Sequence[DType]] = {
    "any": DTYPES,
    "float": _FLOATS,
    "integer": _INTEGERS,
    "number": (*_FLOATS, *_INTEGERS),
    "bits": (*_INTEGERS, BOOL),
    "total": (*_FLOATS, INT64),
    **{str(dtype): (dtype,) for dtype in DTYPES},
    "loop": _FLOATS,  # A scan node. It has no value, and only the scan's results read it.
    "nothing": DTYPES,  # The result of an `Operation`.
}


class Kind(enum.Enum):
    """How the compiler turns an op into kernel calls."""

    SOURCE = enum.auto()  # Has a value without running a kernel.
    VIEW = enum.auto()  # Shares its input's memory, with other strides.
    MAP = enum.auto()  # A scalar function, which fuses with neighbouring maps.
    MATMUL = enum.auto()  # A matrix product, which takes the maps after it as an epilogue.
    REDUCE = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    JOIN = enum.auto()  # The result is filled by copying into views of it.
    LOOP = enum.auto()  # A scan or one of its results. The body becomes a stage that repeats.
    CUSTOM = enum.auto()  # A user's function of whole arrays.
    COMPOSITE = enum.auto()  # Replaced by its expansion, unless the device offers a kernel for it.
    EFFECT = enum.auto()  # Has no kernel of its own; the compiler carries out its `Effect`.
    HOST = enum.auto()  # Carried out by Python, between the native parts of a run.


class Effect(enum.Enum):
    """What running an op does, besides computing a result from its inputs."""

    NONE = enum.auto()
    WRITE = enum.auto()  # Writes the variable that is its first input.
    DRAW = enum.auto()  # Reads the counter of a dataset or random op, and may advance it.
    READ_POSITION = enum.auto()  # Reads how far the run's datasets have got.
    CHECK = enum.auto()  # Fails the run unless its first input is true.
    SEND = enum.auto()  # Gives a gradient to an accumulator or a replica, which counts as training.
    ORDER = enum.auto()  # Makes its control inputs run. No other op has control inputs.


def expect(holds: object, what: str) -> None:
    """Raises `Mismatch`, saying that the node needs `what`, unless `holds` is true."""
    if not holds:
        raise Mismatch(f"it needs {what}")


class DTypeRule(NamedTuple):
    """The dtypes that an op takes and returns, parsed from text such as `"T T -> T, T: float"`.

    Each input and result is named by a key of `DTYPE_SETS`, or by `T`, which stands for one dtype
    throughout, from the set `shared`. A `*` after an input stands for any number of such inputs.
    """

    inputs: tuple[str, ...]
    results: tuple[str, ...]
    shared: str

    @staticmethod
    @functools.cache
    def parse(text: str) -> DTypeRule:
        rule, _, shared = text.partition(", T: ")
        inputs, _, results = (tuple(side.split()) for side in rule.partition("->"))
        names = {name.rstrip("*") for name in (*inputs, *results, shared or "any")}
        if not results or not names <= {"T", *DTYPE_SETS}:
            raise ValueError(f"{text!r} is not a dtype rule such as 'T int64 -> T, T: float'.")
        return DTypeRule(inputs, results, shared or "any")

    def allowed(self, name: str) -> Sequence[DType]:
        """The dtypes that an input or result called `name` may have."""
        return DTYPE_SETS[self.shared if name == "T" else name]

    def input_names(self, count: int) -> list[str]:
        """The name of each of `count` inputs. Raises `Mismatch` if the op takes another number."""
        extra = count - len(self.inputs) + 1
        names = [s.rstrip("*") for s in self.inputs for _ in range(extra if "*" in s else 1)]
        expect(len(names) == count, f"the inputs ({', '.join(self.inputs)})")
        return names

    def result(self, inputs: Sequence[DType], number: int = 0) -> DType:
        """The dtype of result `number`, for a rule that leaves it no choice."""
        if (name := self.results[number]) == "T":
            return inputs[self.input_names(len(inputs)).index("T")]
        if len(DTYPE_SETS[name]) > 1:
            raise ValueError(f"The result may be any {name!r} dtype, so give one to `apply`.")
        return DTYPE_SETS[name][0]

    def check(self, inputs: Sequence[DType], result: DType, number: int = 0) -> None:
        """Raises `Mismatch` unless the rule allows these inputs, with `result` as that result."""
        names = *self.input_names(len(inputs)), self.results[number]
        pairs = list(zip(names, (*inputs, result), strict=True))
        is_one_dtype = len({dtype for name, dtype in pairs if name == "T"}) < 2
        if not is_one_dtype or any(dtype not in self.allowed(name) for name, dtype in pairs):
            shown = f"({', '.join(self.inputs)}) -> {', '.join(self.results)}"
            raise Mismatch(f"it needs the dtypes {shown.replace('T', self.shared)}")


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """The definition of an op: everything about it except the devices' kernels.

    An op has several results if `dtypes` names several. Each result is then a node of its own,
    whose attribute `result` is its number. Write `shape`, `reference` and `expand` without that
    attribute, returning a tuple with an entry for each result; the record picks the node's entry.

    Attributes:
        shape: `(*input_shapes, **attrs)` returns the result's shape or raises `Mismatch`.
        reference: `(*arrays, **attrs)` computes the result in NumPy. Tests compare kernels with
            it, and the CUDA back end uses it to work out batch sizes ahead of the device.
        grad: `(dy, y, i)` returns the gradient for input `i` of the node `y`; `None` means zero.
            Without this rule no gradient flows through the op, even if it is a composite.
        batch: `(b: Batch)` returns the result for all the examples of a vmap, or `None` for the
            default, which is right for any op but may be slower. See `ops/batching.py`.

        dtypes: The text of a `DTypeRule`. An op without one cannot be in a saved model.
        attributes: A `Parser` for each attribute that a saved model stores. The name, `dtypes` and
            `attributes` are the op's stored format, so they may be widened but never narrowed.
        check: `(*inputs, **attrs)` raises `Mismatch` for what the dtype rule and the parsers
            allow, but the shape rule or a kernel cannot take.
        load: `(stored: StoredNode)` builds a node of a saved model, where applying the op to the
            stored inputs and attributes would be wrong or unsafe.
        onnx: `(builder, y, *operand_names)` returns the name of `y` in the ONNX graph, or `y` in
            other ops, or `None` to export the expansion. See `ops/onnx.py`.

        effect: What the op does besides computing its result.
        cost: `(result_shape, *operand_shapes)` counts a kernel's floating-point operations.
        elementwise: Whether each element of a composite or view is from the same one of its input.
        strided: Whether a device's own kernel for a composite gets its inputs with any strides.
            Otherwise they are made dense. Results are always dense.
        private_results: For an op that only the compiler applies, and that so has no `dtypes`, the
            number of its results, which all have one dtype.
        reads: How many inputs are read, if not all. The rest are shape inputs: only their shapes
            are used.
        rule: `(*scalars, **attrs)` defines a scalar function for every device, in the language of
            `graph/scalar.py`.
        rows: `(y)` says for each input whether row r of `y` needs only row r of that input, and
            not all of it. An op without this rule is not row-local.
        expand: `(*inputs, **attrs)` returns the result in simpler ops, or `None` to stay as it is.
        view: `(strides, shape, *input_shapes, **attrs)` returns a view's offset and strides. A
            view must have `rows` too.
        pieces: `(y)` returns a join's copies in order, each as (value, view of `y`).
        adds: Whether a join adds each piece after the first to its view, instead of copying it.
        scans: `(y)` returns the scans that `y` is inside, if not those that its operands are in.
    """

    name: str
    kind: Kind
    shape: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    grad: Callable[[Any, Any, int], Any] | None = None

    dtypes: str | None = None
    attributes: Mapping[str, Parser] = field(default_factory=dict)
    check: Callable[..., None] | None = None
    load: Callable[[Any], Any] | None = None
    onnx: Callable[..., Any] | None = None

    effect: Effect = Effect.NONE
    cost: Callable[..., int] | None = None
    elementwise: bool = False
    strided: bool = False
    private_results: int = 1
    reads: int | None = None
    rule: Callable[..., Any] | None = None
    rows: Callable[[Any], tuple[bool, ...]] | None = None
    expand: Callable[..., Any] | None = None
    view: Callable[..., tuple[int | None, Shape]] | None = None
    pieces: Callable[[Any], list[tuple[Any, Any]]] | None = None
    adds: bool = False
    scans: Callable[[Any], frozenset[int]] | None = None
    batch: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.results > 1:
            if self.kind is not Kind.COMPOSITE:
                raise ValueError(f"{self.name!r} has several results, so it must be a composite.")
            for name in "shape", "reference", "expand":
                if rule := getattr(self, name):
                    object.__setattr__(self, name, functools.partial(_one_result, rule))
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ValueError(f"There is already an op named {self.name!r}.")

    @property
    def dtype_rule(self) -> DTypeRule:
        """`dtypes`, parsed."""
        if self.dtypes is None:
            raise ValueError(f"The op {self.name!r} has no dtype rule.")
        return DTypeRule.parse(self.dtypes)

    @property
    def results(self) -> int:
        """The number of results."""
        return self.private_results if self.dtypes is None else len(self.dtype_rule.results)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def _one_result(rule: Callable[..., Any], /, *inputs: Any, result: int, **attrs: Any) -> Any:
    return rule(*inputs, **attrs)[result]
