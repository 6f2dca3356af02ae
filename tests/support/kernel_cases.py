"""Graphs and feeds that the kernels of every device are tested on."""

import numpy as np

from quaver.ir import Graph, symbol
from quaver.ops import (
    Affine,
    Attention,
    Clip,
    Conv,
    Dequantize,
    Gather,
    Int4MatMul,
    IntegerAttention,
    LayerNorm,
    MatMul,
    Pad,
    Pool,
    Quantize,
    QuantizeRows,
    Slice,
    Softmax,
    Window,
    build,
)
from quaver.ops.accumulation import grouped
from quaver.ops.pointwise import FUNCTIONS

SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 1e-40, 1e-20, 88.5, -103.0, 3e38, -3e38]
SPECIAL += [np.inf, -np.inf, np.nan]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def single(function, x, symbolic=True):
    shape = [f"d{axis}" if symbolic and size > 1 else size for axis, size in enumerate(x.shape)]
    node = build.placeholder("x", shape, x.dtype)
    results = function(node)
    results = results if isinstance(results, list) else [results]
    return Graph.of([node], {f"y{n}": y for n, y in enumerate(results)}), {"x": x}


def extreme(rng, shape, dtype):
    """Half of the values are the type's limits."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, endpoint=True)
    edges = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 0.5, edges, values).astype(dtype)


def at_the_bound(rng, outputs, depth, group):
    """[outputs, depth] weights whose groups sum to exactly 128 or -128."""
    weights = np.zeros((outputs, depth + 1), np.int8)
    members = grouped(np.arange(1, depth + 1)[None], group)[0]  # 0 stands for padding
    for row in weights:
        for indices in members:
            shares = rng.multinomial(128 - group, np.ones(group) / group) + 1
            row[indices] = shares * rng.choice([-1, 1])
    return weights[:, 1:].copy()


def declared(rng, name, array, fixed=()):
    """An input whose sizes are symbolic at random."""
    shape = [
        size if axis - array.ndim in fixed or size == 1 or rng.random() < 0.5 else f"{name}{axis}"
        for axis, size in enumerate(array.shape)
    ]
    return build.placeholder(name, shape, array.dtype)


def some_window(rng, rank, transposed=False):
    size, stride, dilation = (
        rng.choice(x, rank).tolist() for x in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    before, after = (rng.choice([0, 1, 1, 3, -1], rank).tolist() for _ in range(2))
    spread = rng.choice([1, 2], rank).tolist() if transposed else None
    window = Window.of(size, stride, dilation, before, after, spread)
    return window, [reach + int(rng.integers(2, 24 // rank)) for reach in window.reach]


def every_function(dtype, count):
    rng = np.random.default_rng(0)
    x = np.concatenate([SPECIAL * 3, rng.normal(size=count - 42) * 4]).astype("f4")
    if dtype != "f4":
        edges = [0, -1, -(2**31), -(2**63)] * 9
        x = np.concatenate([edges, rng.integers(-9, 9, count - 36)]).astype(dtype)
    x = np.stack([rng.permutation(x) for _ in range(3)])

    def everything(node):
        operands = [Slice(0, row, 1)(node) for row in range(3)]
        return [
            build.apply(name, *operands[: function.arity])
            for name, function in FUNCTIONS.items()
            if x.dtype.kind in function.kinds and function.formula
        ]

    return single(everything, x, symbolic=False)


def normalisations(shape, symbolic):
    x = normal(*shape) * 7 + 2
    return single(lambda node: [Softmax()(build.mul(node, 3)), LayerNorm(1e-5)(node)], x, symbolic)


def quantized_rows(shape, symbolic):
    x = normal(*shape) * 7 + 2
    x[0, 0], x[0, 1], x[1, 0, 0], x[1, 1, -1] = 0, 1e-42, np.nan, np.inf
    return single(lambda node: QuantizeRows()(node).results(), x, symbolic)


def pooling(dtype, channels, height):
    x = (normal(2, 9, 8, channels) * 30).astype("i4").astype(dtype)
    window = Window.of([height, 2], [2, 1], [1, 2], [1, 0], [2, 1])
    return single(lambda n: [Pool(kind, window)(n) for kind in ("max", "sum")], x, channels == 3)


def attention(heads, queries, keys, widths, bias_shape, kind=Attention):
    """`widths` are of the keys and of the values. The heads share their keys."""
    feed = {"q": normal(2, heads, queries, widths[0]), "k": normal(2, 1, keys, widths[0], seed=1)}
    feed["v"] = normal(2, heads, keys, widths[1], seed=2)
    nodes = [
        build.placeholder(name, (*x.shape[:2], "n" if name == "q" else "m", x.shape[3]))
        for name, x in feed.items()
    ]
    if bias_shape:
        feed["bias"] = np.where(normal(*bias_shape) > 0.5, -np.inf, normal(*bias_shape, seed=3))
        nodes.append(build.placeholder("bias", bias_shape))
    return Graph.of(nodes, {"y": kind(0.3, True)(*nodes)}), feed


def integer_attention(*sizes):
    return attention(*sizes, kind=IntegerAttention)


def int4_product(x, outputs, blocks, scale_dtype="u1"):
    """A node with random codes, of which the first two outputs' are the least and the greatest."""
    rng, depth = np.random.default_rng(0), x.shape[-1]
    codes = rng.integers(256, size=(outputs, depth // 2), dtype="u1")
    codes[:1], codes[1:2] = 255, 0
    scales, zeros = rng.integers(256, size=(2, outputs, blocks), dtype="u1")
    scales = scales if scale_dtype == "u1" else normal(outputs, blocks)
    factors = np.where(np.arange(depth) < 32, 1, normal(depth))
    return Int4MatMul()(x, *map(build.constant, (factors, codes, scales, zeros)))


def _random_step(rng, nodes):
    x = nodes[-1] if rng.random() < 0.7 else nodes[rng.integers(len(nodes))]
    axis = int(rng.integers(x.rank))
    match rng.integers(11):
        case 0:
            return build.transpose(x, rng.permutation(x.rank).tolist())
        case 1:
            return build.reshape(x, [x.type.size // x.shape[axis], 1, x.shape[axis]])
        case 2:
            return Slice(axis, x.shape[axis] - 1, (x.shape[axis] + 1) // 2, -2)(x)
        case 3:
            return build.concat([x, build.mul(x, 2), x][: rng.integers(2, 4)], axis)
        case 4:
            return build.add(x, next(y for y in nodes if y.shape == x.shape))
        case 5:
            return build.sub(x, build.reduce("max", x, [axis]))
        case 6:
            return Gather(axis)(x, build.constant([0, -1, 0]))
        case 7:
            return Pad(tuple((a == axis, 2 * (a == axis)) for a in range(x.rank)), 3)(x)
        case 8:
            affine = Affine.of(2, 100)
            return Dequantize(affine)(Quantize(affine, np.dtype("u1"))(x))
        case 9:
            return Clip(-50, 50)(MatMul()(Clip(-9, 9)(x), build.move_axis(Clip(0, 2)(x), -1, -2)))
    return build.broadcast(build.reduce("sum", Clip(-9, 9)(x), [axis]), x.shape)


def random_chain(seed, width, length):
    """Of views and fusions."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, (3, 4, width)).astype("f4")  # whole numbers keep every sum exact

    def chain(node):
        nodes = [node]
        for _ in range(length):
            nodes.append(_random_step(rng, nodes))
        return [nodes[-1], nodes[rng.integers(len(nodes))]]

    return single(chain, x, symbolic=seed % 2)


def no_rows():
    x = build.placeholder("x", [symbol("found", least=0), 8])
    outputs = {"rows": Softmax()(x), "products": MatMul()(build.transpose(x, [1, 0]), x)}
    outputs |= {kind: build.reduce(kind, x, [0]) for kind in ("sum", "max")}
    return Graph.of([x], outputs), {"x": np.zeros((0, 8), "f4")}


def no_keys():
    q, k = build.placeholder("q", [3, 8]), build.placeholder("k", [symbol("found", least=0), 8])
    feed = {"q": normal(3, 8), "k": normal(0, 8)}
    return Graph.of([q, k], {"y": Attention(0.3)(q, k, k)}), feed


EMPTY_AT_RUN_TIME = [no_rows, no_keys]


def padded_convolution(filters, zero, channels=None):
    """3x3, on uint8. `channels` may name the input's last axis."""
    x = extreme(np.random.default_rng(0), (1, 12, 12, filters.shape[-1]), "u1")
    node = build.placeholder("x", (*x.shape[:-1], channels or x.shape[-1]), x.dtype)
    op = Conv(Window.of([3, 3], before=[1, 1], after=[1, 1]), 1, zero)
    return Graph.of([node], {"y": op(node, build.constant(filters))}), {"x": x}
