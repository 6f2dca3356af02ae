"""How a tuner's results reach the kernel generators.

A stored schedule is only ever compared with the ones that the generator itself offers for the
product, so no number from a file gets into generated code.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from quaver.codegen.product import Product
from quaver.ir import Dim
from quaver.ops import Conv

S = TypeVar("S")
Settings: TypeAlias = Mapping[str, Any]  # a schedule as JSON: its "kind", and its fields
Tuned: TypeAlias = Mapping[str, Settings]  # by task key


def spelled(sizes: Iterable[Dim], separator: str = "x") -> str:
    """Free sizes lose their names, so that a key suits every model that has the same layer."""
    return separator.join(str(size) if isinstance(size, int) else "?" for size in sizes)


def task_key(product: Product, *details: str) -> str:
    """Equal for products that the same schedules suit. Records store it: do not respell it."""
    op, (left, right) = product.op, product.node.inputs
    words = [op.name, f"{left.dtype}*{right.dtype}"]
    words.append(spelled((product.batches, product.rows, product.depth, product.columns)))
    if isinstance(op, Conv):
        words.append(f"image={spelled(left.shape[1:-1])}")
        for field in ("size", "stride", "dilation", "spread"):
            if set(values := getattr(op.window, field)) != {1}:
                words.append(f"{field}={spelled(values)}")
    if product.weights is None:
        words.append("unpacked")
    return " ".join([*words, *details])


def settings_of(schedule: Any) -> dict[str, Any]:
    return {"kind": type(schedule).__name__, **vars(schedule)}


def recorded(tuned: Tuned, key: str, candidates: Iterable[S]) -> S | None:
    """The candidate that was recorded for the task, if there is one."""
    if key not in tuned:
        return None
    for candidate in candidates:
        if settings_of(candidate) == tuned[key]:
            return candidate
    warnings.warn(f"the tuning record for {key} does not suit it; tune again", stacklevel=1)
    return None
