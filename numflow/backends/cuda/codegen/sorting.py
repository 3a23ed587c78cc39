"""`argsort` as a merge sort: a job for each doubling of the sorted runs, and a thread an element.

A thread counts, by bisection, the elements of the neighbouring run that come before its own. That
gives its place in the merged run, so no thread waits for another.
"""

from __future__ import annotations

from numflow.backends.cuda.codegen.source import SourceBuilder
from numflow.compiler.plan import View


def merge(
    code: SourceBuilder,
    arrays: tuple[View, ...],
    point: str,
    length: int,
    width: int,
    descending: bool,
) -> None:
    """Emits one element's part in merging pairs of runs of `width`, in rows of `length`.

    The arrays are the values, their positions in the runs, and those in the merged runs. The first
    job gets no positions, since its runs are single elements.
    """
    values, *before, after = arrays
    size, run = code.number(length), code.number(width)
    place = code.let(f"modulo({point}, {size})")
    row = code.let(f"{point} - {place}")

    def position(i: str) -> str:
        return code.let(code.load(before[0], f"{row} + {i}")) if before else i

    def is_less(a: str, b: str) -> str:
        a, b = (b, a) if descending else (a, b)
        return f"(({a} < {b}) | (({a} == {a}) & ({b} != {b})))"  # NaN is the largest.

    own = position(place)
    value = code.let(code.load(values, f"{row} + {own}"))
    first = code.let(f"min(({place} ^ {run}) & -{run}, {size})")  # The width is a power of 2.
    low, high = code.let(f"{first} + 0"), code.let(f"min({first} + {run}, {size})")
    with code.under(f"while {low} < {high}"):
        middle = code.let(f"({low} + {high}) >> 1")
        other = code.let(code.load(values, f"{row} + {position(middle)}"))
        wins_ties = f"(({middle} < {place}) and not {is_less(value, other)})"
        with code.under(f"if {is_less(other, value)} or {wins_ties}"):
            code.line(f"{low} = {middle} + 1")
        with code.under("else"):
            code.line(f"{high} = {middle}")
    code.store(after, f"{row} + ({place} & ~{run}) + {low} - {first}", own)
