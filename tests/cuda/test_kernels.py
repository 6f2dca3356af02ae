"""The kernels other than products. Even in float32 they give the CPU's bits."""

import numpy as np
import pytest
from engine.test_kernels import SPECIAL, normal, random_step, single
from rig import GENERATIONS, ON_GPU, assert_as_cpu, assert_as_reference, engine_for, some_gpu

from quaver.errors import InputError
from quaver.ir import Graph, symbol
from quaver.ops import (
    Affine,
    Attention,
    Gather,
    Iota,
    LayerNorm,
    MatMul,
    Pool,
    Quantize,
    QuantizeRows,
    Slice,
    Softmax,
    Window,
    build,
)
from quaver.ops.pointwise import FUNCTIONS
from quaver.ops.quantized import Requantize


@pytest.mark.parametrize(
    ("dtype", "capability"), [("f4", 80), ("i4", 61), ("u1", 75), ("i2", 90), ("i8", 80), ("?", 80)]
)
def test_every_function_has_the_bits_of_the_reference(dtype, capability):
    rng = np.random.default_rng(0)
    x = np.concatenate([SPECIAL * 3, rng.normal(size=58) * 4]).astype("f4")
    if dtype != "f4":
        x = np.concatenate([[0, -1, -(2**31), -(2**63)] * 9, rng.integers(-9, 9, 64)]).astype(dtype)

    def everything(node):
        operands = [Slice(0, row, 1)(node) for row in range(3)]
        return [
            build.apply(name, *operands[: function.arity])
            for name, function in FUNCTIONS.items()
            if x.dtype.kind in function.kinds and function.formula
        ]

    rows = np.stack([rng.permutation(x) for _ in range(3)])
    assert_as_reference(*single(everything, rows, symbolic=False), capability)


def test_conversions_with_special_values():
    def conversions(node):
        forms = [(Affine.of(0.3, -5), "i1", "even"), (Affine.of([1, 2], [9, 0], 0), "u2", "away")]
        quantized = [Quantize(a, np.dtype(t), None, rounding)(node) for a, t, rounding in forms]
        again = Requantize(
            Affine.of(0.7, 3), Quantize(Affine.of(3), np.dtype("i1"), None, "upward")
        )
        casts = [build.cast(node, np.dtype(dtype)) for dtype in ("i8", "i4", "u1", "?")]
        return [*quantized, again(quantized[1]), *casts]

    assert_as_cpu(*single(conversions, np.array([SPECIAL * 2] * 2, "f4"), False))


@pytest.mark.parametrize(("width", "symbolic"), [(1, 0), (37, 0), (768, 0), (1000, 1), (8200, 0)])
def test_row_kernels(width, symbolic):
    x = normal(2, 2, width) * 7 + 2
    assert_as_cpu(*single(lambda n: [Softmax()(build.mul(n, 3)), LayerNorm(1e-5)(n)], x, symbolic))
    x[0, 0], x[0, 1], x[1, 0, 0], x[1, 1, -1] = 0, 1e-42, np.nan, np.inf
    assert_as_reference(*single(lambda node: QuantizeRows()(node).results(), x, symbolic))


@pytest.mark.parametrize(("axes", "dtype"), [([1], "i4"), ([2], "i8"), ([0, 1, 2], "u1")])
def test_reductions(axes, dtype):
    x = normal(2, 5, 70)
    for values, kinds in (
        (x, ["mean", "min"]),
        ((x * 99).astype("i4").astype(dtype), ["sum", "max"]),
    ):
        graph, feed = single(
            lambda n, kinds=kinds: [build.reduce(k, n, axes) for k in kinds], values, axes == [1]
        )
        assert_as_cpu(graph, feed)


@pytest.mark.parametrize(("dtype", "channels", "size"), [("f4", 3, 3), ("u1", 8, 3), ("i1", 4, 5)])
def test_pooling(dtype, channels, size):
    x = (normal(2, 9, 8, channels) * 30).astype("i4").astype(dtype)
    window = Window.of([size, 2], [2, 1], [1, 2], [1, 0], [2, 1])
    graph, feed = single(lambda n: [Pool(k, window)(n) for k in ("max", "sum")], x, channels == 3)
    assert_as_reference(graph, feed)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "bias_shape"),
    [(1, 1, 8, None), (5, 131, 7, (5, 131)), (33, 65, 68, (2, 1, 1, 65))],
)
def test_attention(queries, keys, width, bias_shape):
    feed = {"q": normal(2, 2, queries, width), "k": normal(2, 1, keys, width, seed=1)}
    feed["v"] = normal(2, 2, keys, width + 4, seed=2)
    nodes = [
        build.placeholder(name, (*x.shape[:2], "n" if name == "q" else "m", x.shape[3]))
        for name, x in feed.items()
    ]
    if bias_shape:
        feed["bias"] = np.where(normal(*bias_shape) > 0.5, -np.inf, normal(*bias_shape, seed=3))
        feed["bias"][0] = -np.inf
        nodes.append(build.placeholder("bias", bias_shape))
    assert_as_cpu(Graph.of(nodes, {"y": Attention(0.3, True)(*nodes)}), feed)


@pytest.mark.parametrize("seed", range(60 if ON_GPU else 10))
def test_random_chains_of_views_and_fusions(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, (3, 4, 10 + seed % 3)).astype("f4")  # whole numbers keep sums exact

    def chain(node):
        nodes = [node]
        for _ in range(6):
            nodes.append(random_step(rng, nodes))
        return [nodes[-1], nodes[rng.integers(len(nodes))]]

    assert_as_reference(*single(chain, x, symbolic=seed % 2), GENERATIONS[seed % 4])


def test_sizes_as_tensors():
    def sizes(node):
        return [
            build.add(Iota(node.shape[0])(), node),
            build.dim_tensor([node.shape[0] * 2**40, 7]),
        ]

    assert_as_reference(*single(sizes, np.arange(200)))


def test_a_size_of_zero_at_run_time():
    x = build.placeholder("x", [symbol("found", least=0), 8])
    outputs = {"rows": Softmax()(x), "sums": MatMul()(build.transpose(x, [1, 0]), x)}
    assert_as_reference(Graph.of([x], outputs), {"x": np.zeros((0, 8), "f4")})


@pytest.mark.parametrize("index", [5, -6, 2**32])
def test_an_index_out_of_range_is_named_and_the_engine_goes_on(index):
    table, indices = normal(5, 8), build.placeholder("indices", ["count"], np.dtype("i8"))
    found = Gather(0)(build.constant(table), indices, sources=("lookup",))
    with some_gpu():
        engine = engine_for(Graph.of([indices], {"y": Softmax()(found), "z": found}), 61)
        with pytest.raises(InputError, match=f"lookup: index {index} is out of range .* 5 entries"):
            engine.run({"indices": np.array([0, index, index])})
        assert (engine.run({"indices": np.array([4, -5, 1])})["z"] == table[[4, 0, 1]]).all()
