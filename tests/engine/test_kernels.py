"""The kernels other than products, and the fusion and views that they share."""

import numpy as np
import pytest
from guarded import assert_close, assert_exact, run_guarded

import quaver
from quaver.ir import Graph
from quaver.ops import (
    Affine,
    Attention,
    Clip,
    Dequantize,
    Gather,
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
from quaver.ops.pointwise import FUNCTIONS

SPECIAL = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    1e-40,
    1e-20,
    88.5,
    -103.0,
    3e38,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def single(function, x, symbolic=True):
    shape = [f"d{axis}" if symbolic and size > 1 else size for axis, size in enumerate(x.shape)]
    node = build.placeholder("x", shape, x.dtype)
    results = function(node)
    results = results if isinstance(results, list) else [results]
    return Graph.of([node], {f"y{n}": y for n, y in enumerate(results)}), {"x": x}


@pytest.mark.parametrize("dtype", ["f4", "i4", "u1", "i8", "?"])
def test_every_function_has_the_bits_of_the_reference(dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([SPECIAL * 3, rng.normal(size=59) * 4]).astype("f4")
    if dtype != "f4":
        x = np.concatenate([[0, -1, -(2**31), -(2**63)] * 9, rng.integers(-9, 9, 65)]).astype(dtype)
    x = np.stack([rng.permutation(x) for _ in range(3)])

    def everything(node):
        operands = [Slice(0, row, 1)(node) for row in range(3)]
        return [
            build.apply(name, *operands[: function.arity])
            for name, function in FUNCTIONS.items()
            if x.dtype.kind in function.kinds and function.formula
        ]

    assert_exact(*single(everything, x, symbolic=False))


@pytest.mark.parametrize("rounding", ["even", "upward", "away"])
def test_quantize_with_special_values(rounding):
    x = np.array([SPECIAL * 3] * 2, "f4")
    forms = [
        (Affine.of(1, 0), "u1"),
        (Affine.of(0.3, -5), "i1"),
        (Affine.of([1, 2], [9, 0], 0), "u2"),
    ]
    assert_exact(
        *single(
            lambda node: [Quantize(a, np.dtype(t), None, rounding)(node) for a, t in forms],
            x,
            False,
        )
    )


@pytest.mark.parametrize("width", [1, 15, 16, 37, 768])
@pytest.mark.parametrize("symbolic", [False, True])
def test_row_kernels(width, symbolic):
    x = normal(3, 5, width) * 7 + 2
    assert_close(*single(lambda n: [Softmax()(build.mul(n, 3)), LayerNorm(1e-5)(n)], x, symbolic))
    x[0, 0], x[0, 1], x[1, 0, 0], x[2, 0, -1] = 0, 1e-42, np.nan, np.inf
    assert_exact(*single(lambda node: QuantizeRows()(node).results(), x, symbolic))


@pytest.mark.parametrize("axes", [[0], [1], [3], [1, 2], [2, 3], [0, 2], [0, 1, 2, 3]])
def test_reductions(axes):
    x = normal(2, 5, 3, 70)
    kinds = ("sum", "mean", "max", "min")
    assert_close(*single(lambda n: [build.reduce(k, n, axes) for k in kinds], x, len(axes) == 1))
    assert_exact(*single(lambda n: build.reduce("sum", n, axes), (x * 99).astype("i4"), False))


@pytest.mark.parametrize("dtype", ["f4", "u1", "i1"])
@pytest.mark.parametrize("channels", [3, 70])
def test_pooling(dtype, channels):
    x = (normal(2, 9, 8, channels) * 30).astype("i4").astype(dtype)
    window = Window.of([3, 2], [2, 1], [1, 2], [1, 0], [2, 1])
    assert_exact(*single(lambda n: [Pool(k, window)(n) for k in ("max", "sum")], x, channels == 3))


@pytest.mark.parametrize(
    ("queries", "keys", "width", "bias_shape"),
    [(1, 1, 8, None), (17, 17, 32, (2, 1, 1, 17)), (5, 41, 7, (5, 41)), (33, 6, 64, (2, 3, 33, 1))],
)
@pytest.mark.parametrize("target", ["cpu", "cpu:portable"])
def test_attention(queries, keys, width, bias_shape, target):
    feed = {"q": normal(2, 3, queries, width), "k": normal(2, 1, keys, width, seed=1)}
    feed["v"] = normal(2, 3, keys, width + 3, seed=2)
    nodes = [
        build.placeholder(name, (*x.shape[:2], "n" if name == "q" else "m", x.shape[3]))
        for name, x in feed.items()
    ]
    if bias_shape:
        feed["bias"] = np.where(normal(*bias_shape) > 0.5, -np.inf, normal(*bias_shape, seed=3))
        nodes.append(build.placeholder("bias", bias_shape))
    assert_close(Graph.of(nodes, {"y": Attention(0.3, True)(*nodes)}), feed, target)


def random_step(rng, nodes):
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


@pytest.mark.parametrize("seed", range(30))
def test_random_chains_of_views_and_fusions(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, (3, 4, 10)).astype("f4")  # whole numbers keep every sum exact

    def chain(node):
        nodes = [node]
        for _ in range(7):
            nodes.append(random_step(rng, nodes))
        return [nodes[-1], nodes[rng.integers(len(nodes))]]

    assert_exact(*single(chain, x, symbolic=seed % 2))


def test_a_view_of_a_tensor_that_another_reader_forces_into_memory():
    def both(node):
        turned = build.transpose(node, [1, 0])
        back = build.transpose(Slice(1, 0, 2)(turned), [1, 0])
        return [build.reshape(back, [8]), build.mul(build.reshape(turned, [12]), 2)]

    assert_exact(*single(both, normal(3, 4), symbolic=False))


def test_a_sum_has_the_same_bits_along_any_axis():
    x = normal(500, 19) + 100
    down = run_guarded(*single(lambda node: build.reduce("sum", node, [0]), x))[0]["y0"]
    across = run_guarded(*single(lambda node: build.reduce("sum", node, [1]), x.T.copy()))[0]["y0"]
    assert down.tobytes() == across.tobytes()


def test_an_epilogue_is_one_kernel():
    x = normal(9, 20)

    def layer(node):
        product = build.add(MatMul()(node, build.constant(normal(20, 20))), normal(20))
        return Quantize(Affine.of(0.1), np.dtype("u1"))(Clip(0, None)(build.add(product, node)))

    graph, feed = single(layer, x, symbolic=False)
    assert len(quaver.compile(graph).profile(feed)) == 1


def test_targets_give_the_same_float_bits():
    def layers(node):
        hidden = LayerNorm(1e-5)(MatMul()(node, build.constant(normal(300, 50))))
        hidden = build.apply("gelu", Attention(0.2)(hidden, hidden, hidden))
        return [Softmax()(hidden), build.reduce("mean", hidden, [1])]

    graph, feed = single(layers, normal(2, 21, 300), symbolic=False)
    fast, portable = (run_guarded(graph, feed, target)[0] for target in ("cpu", "cpu:portable"))
    assert all(fast[name].tobytes() == portable[name].tobytes() for name in fast)
