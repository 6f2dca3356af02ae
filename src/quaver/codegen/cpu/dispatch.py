"""Picks the kernel generator for a step."""

from collections.abc import Callable

from quaver import ops
from quaver.codegen.cpu import elementwise, rows
from quaver.codegen.cpu.attention import attention
from quaver.codegen.cpu.depthwise import depthwise, is_depthwise
from quaver.codegen.cpu.kernel import Kernel
from quaver.codegen.cpu.matrix import matrix
from quaver.codegen.cpu.product import Product, choose_arithmetic
from quaver.codegen.cpu.schedules import default_schedule
from quaver.codegen.cpu.tokens import live_tokens
from quaver.codegen.cpu.windows import pool
from quaver.codegen.cpu.winograd import Winograd, winograd
from quaver.ir import Op
from quaver.passes.positions import LiveTokens


def _product(k: Kernel) -> None:
    if is_depthwise(k.anchor):
        depthwise(k)
        return
    product = Product.of(k.anchor)
    arithmetic = choose_arithmetic(product, k.target)
    schedule = default_schedule(product, arithmetic.dot, k.target)
    if isinstance(schedule, Winograd):
        winograd(k, product, schedule)
    else:
        matrix(k, product, arithmetic, schedule)


_GENERATORS: dict[type[Op], Callable[[Kernel], None]] = {
    ops.Attention: attention,
    ops.Conv: _product,
    ops.DimTensor: elementwise.dim_tensor,
    ops.Gather: elementwise.gather,
    ops.Iota: elementwise.iota,
    ops.LayerNorm: rows.layer_norm,
    LiveTokens: live_tokens,
    ops.MatMul: _product,
    ops.Pool: pool,
    ops.QuantizeRows: rows.quantize_rows,
    ops.Reduce: rows.reduce,
    ops.Softmax: rows.softmax,
}


def generate(k: Kernel) -> None:
    if k.step.anchor is None:
        elementwise.pointwise(k)
    else:
        k.kind = k.anchor.op.name
        _GENERATORS[type(k.anchor.op)](k)
    k.finish()
