"""Matrix products and convolutions over odd shapes and extreme values."""

import numpy as np
import pytest
from onnx import helper
from support import onnx_model, oracle
from support.guarded import assert_close, assert_exact
from support.kernel_cases import at_the_bound, declared, extreme, padded_convolution, some_window

import quaver
from quaver.codegen.cpu.targets import host_target
from quaver.ir import Graph
from quaver.ops import Affine, Conv, MatMul, Quantize, Window, build
from quaver.ops.accumulation import group_loads, largest_safe_group

TARGETS = ["cpu", "cpu:portable"]
OPERANDS = [("u1", "i1"), ("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i2", "i1"), ("u2", "i2")]


def some_weights(rng, outputs, depth, dtype):
    if dtype == "i1" and (group := rng.choice([0, 2, 4, 8, 8, 8])):
        return at_the_bound(rng, outputs, depth, group), 0
    return extreme(rng, (outputs, depth), dtype), int(extreme(rng, (), dtype)) * int(
        rng.integers(2)
    )


@pytest.mark.parametrize("seed", range(36))
def test_integer_matmul_with_constant_weights(seed):
    rng = np.random.default_rng(seed)
    left, right = OPERANDS[seed % len(OPERANDS)]
    rows, depth, columns = (
        int(rng.choice(sizes))
        for sizes in (
            [1, 2, 3, 7, 50, 301],
            [1, 3, 15, 16, 17, 70, 1100],
            [1, 7, 8, 17, 24, 100, 130],
        )
    )
    x = extreme(rng, (2, rows, depth), left)
    weights, right_zero = some_weights(rng, columns, depth, right)
    node = declared(rng, "x", x, fixed=[-1])
    product = MatMul(int(extreme(rng, (), left)), right_zero)(node, build.constant(weights.T))
    assert_exact(Graph.of([node], {"y": product}), {"x": x}, TARGETS[seed % 5 == 4])


@pytest.mark.parametrize("seed", range(18))
def test_batched_matmul_of_two_inputs(seed):
    rng = np.random.default_rng(seed)
    left, right = [*OPERANDS[1:], ("f4", "f4"), ("f4", "f4"), ("i8", "i8")][seed % 8]
    rows, depth, columns = rng.choice([1, 5, 16, 33, 70, 600], 3, p=[0.19] * 5 + [0.05])
    batches = [((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)), ((3,), ())][seed % 4]
    shapes = (*batches[0], rows, depth), (*batches[1], columns, depth)
    narrow = left[1] in "12"
    a, b = (
        extreme(rng, shape, dtype) if narrow else (rng.normal(size=shape) * 9).astype(dtype)
        for shape, dtype in zip(shapes, (left, right))
    )
    b = b if seed % 3 else b.swapaxes(-1, -2).copy()
    nodes = [declared(rng, "a", a), declared(rng, "b", b)]
    op = MatMul(*(int(extreme(rng, (), t)) for t in (left, right))) if narrow else MatMul()
    product = op(nodes[0], build.move_axis(nodes[1], -1, -2) if seed % 3 else nodes[1])
    check = assert_close if left == "f4" else assert_exact
    check(Graph.of(nodes, {"y": product}), {"a": a, "b": b}, TARGETS[seed % 5 == 4])


@pytest.mark.parametrize("seed", range(48))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    left, right = [*OPERANDS, ("f4", "f4")][seed % 7]
    window, image = some_window(rng, [2, 1, 2, 2, 3][seed % 5], transposed=seed % 8 == 1)
    groups, channels, outputs = [
        (1, 3, 20),
        (1, 32, 9),
        (3, 5, 6),
        (19, 1, 1),
        (72, 1, 1),
        (2, 1, 2),
    ][seed % 6]
    shape, filter_shape = (2, *image, groups * channels), (groups * outputs, *window.size, channels)
    if left == "f4":
        x, filters = (rng.normal(size=s).astype("f4") for s in (shape, filter_shape))
        op = Conv(window, groups)
    else:
        x = extreme(rng, shape, left)
        filters, zero = some_weights(rng, filter_shape[0], int(np.prod(filter_shape[1:])), right)
        op = Conv(window, groups, int(extreme(rng, (), left)), zero)
    feed = {"x": x, "w": filters.reshape(filter_shape)}
    nodes = [declared(rng, "x", x, fixed=[-1]), build.placeholder("w", filter_shape, filters.dtype)]
    result = op(nodes[0], nodes[1] if seed % 9 == 8 else build.constant(feed["w"]))
    check = assert_close if left == "f4" else assert_exact
    check(Graph.of(nodes, {"y": result}), feed, TARGETS[seed % 11 == 10])


@pytest.mark.parametrize("seed", range(16))
def test_three_by_three_convolution_at_the_bound(seed):
    rng = np.random.default_rng(seed)
    channels, outputs = int(rng.choice([16, 32, 48, 144])), int(rng.choice([16, 40, 64]))
    x = extreme(rng, (2, *rng.integers(3, 24, 2), channels), "u1")
    if seed % 4 == 0:
        x[...] = 255
    filters = at_the_bound(rng, outputs, 9 * channels, 8).reshape(outputs, 3, 3, channels)
    filters = np.abs(filters) if seed % 8 == 0 else filters
    window = Window.of([3, 3], before=rng.integers(0, 2, 2).tolist(), after=[1, seed % 2])
    node = declared(rng, "x", x, fixed=[-1])
    result = Conv(window, 1, int(rng.choice([0, 77, 255])))(node, build.constant(filters))
    assert_exact(Graph.of([node], {"y": result}), {"x": x})


@pytest.mark.parametrize("zero", [-5, 300])
@pytest.mark.parametrize("channels", [3, 16])  # 16 would suit Winograd
def test_padding_with_a_zero_point_beyond_the_type(zero, channels):
    filters = at_the_bound(np.random.default_rng(0), 16, 9 * channels, 8)
    assert_exact(*padded_convolution(filters.reshape(16, 3, 3, channels), zero))


def test_padding_an_input_whose_channels_are_named():
    filters = at_the_bound(np.random.default_rng(0), 16, 9 * 144, 8).reshape(16, 3, 3, 144)
    assert_exact(*padded_convolution(filters, 77, "channels"))


def test_products_over_frames_that_only_a_long_signal_has():
    """At the sizes that the heuristics assume, this signal would have no frame at all."""
    rng = np.random.default_rng(0)
    x = build.placeholder("x", [1, "samples", 1])
    filters, weights = (rng.normal(size=s).astype("f4") for s in ((256, 400, 1), (256, 256)))
    frames = Conv(Window.of([400], [320]))(x, build.constant(filters))
    outputs = {
        "as rows": MatMul()(frames, build.constant(weights)),
        "as depth": MatMul()(build.transpose(frames, [0, 2, 1]), frames),
    }
    assert_close(Graph.of([x], outputs), {"x": rng.normal(size=(1, 1500, 1)).astype("f4")})


@pytest.mark.parametrize("seed", range(10))
def test_trained_looking_weights_that_break_the_bound(seed):
    rng = np.random.default_rng(seed)
    depth, columns = int(rng.choice([130, 256, 1111])), int(rng.choice([72, 100, 128]))
    zero = int(rng.choice([0, 0, 40]))
    weights = np.clip(rng.standard_t(4, (depth, columns)) * 22 + zero, -128, 127).astype("i1")
    x = extreme(rng, (1, rng.choice([17, 33, 300]), depth), ["u1", "i1"][seed % 2])
    node = declared(rng, "x", x, fixed=[-1])
    graph = Graph.of([node], {"y": MatMul(3, zero)(node, build.constant(weights))})
    assert_exact(graph, {"x": x})
    if host_target().name == "avx2" and seed == 0:
        assert "sparse" in quaver.compile(graph).profile({"x": x})[0].kind


@pytest.mark.parametrize("target", TARGETS)
def test_full_range_operands_do_not_saturate(target):
    x = build.placeholder("x", [1, 64], np.dtype("u1"))
    graph = Graph.of([x], {"y": MatMul()(x, build.constant(np.full((64, 1), 127, "i1")))})
    assert quaver.compile(graph, target).run({"x": np.full((1, 64), 255, "u1")})["y"] == 2_072_640


def test_integer_convolution_agrees_with_onnx_runtime():
    rng = np.random.default_rng(0)
    x, filters = extreme(rng, (1, 6, 9, 11), "u1"), extreme(rng, (4, 3, 3, 2), "u1")
    attributes = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    model = onnx_model(
        [helper.make_node("ConvInteger", ["x", "w", "zx", "zw"], ["y"], **attributes)],
        {"x": x},
        ["y"],
        {"w": filters, "zx": np.uint8(7), "zw": np.uint8(140)},
    )
    node = build.placeholder("x", x.shape, x.dtype)
    op = Conv(Window.of([3, 2], [2, 1], [1, 2], [1, 0], [2, 1]), 2, 7, 140)
    result = op(build.channels_last(node), build.constant(filters.transpose(0, 2, 3, 1)))
    engine = quaver.compile(Graph.of([node], {"y": build.channels_first(result)}))
    np.testing.assert_array_equal(engine.run({"x": x})["y"], oracle(model, {"x": x})["y"])


@pytest.mark.parametrize("width", [16, 17, 37])
def test_vector_body_and_tail_round_alike(width):
    x = build.placeholder("x", [17, "width"])
    graph = Graph.of([x], {"y": Quantize(Affine.of(4), np.dtype("i1"))(x)})
    steps = np.repeat(np.arange(-8, 9, dtype="f4")[:, None], width, 1)
    ties_to_even = [-2, -2, -2, -1, -1, -1, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert (ties_to_even == quaver.compile(graph).run({"x": steps})["y"].T).all()


@pytest.mark.parametrize("group", [2, 4, 8])
def test_the_proof_finds_the_largest_group(group):
    weights = at_the_bound(np.random.default_rng(group), 5, 96, group)
    assert largest_safe_group(weights) == group
    assert (group_loads(weights, group) == 128).all()
    weights[3, 40] += np.sign(weights[3, 40])
    assert largest_safe_group(weights) < group


@pytest.mark.skipif(host_target().name != "avx2", reason="needs AVX2 without VNNI")
def test_bounded_weights_use_the_narrow_accumulator():
    x = build.placeholder("x", [4, 64], np.dtype("u1"))
    weights = build.constant(at_the_bound(np.random.default_rng(0), 16, 64, 8).T)
    engine = quaver.compile(Graph.of([x], {"y": MatMul()(x, weights)}))
    assert [k.kind for k in engine.profile({"x": np.zeros((4, 64), "u1")})] == ["MatMul u8i8/g8"]


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_row_has_the_same_bits_in_every_variant(dtype):
    random, x = np.random.default_rng(0), build.placeholder("x", ["rows", 701], np.dtype(dtype))
    weights = random.integers(-16, 17, (701, 150)).astype("i1" if dtype == "u1" else dtype)
    graph = Graph.of([x], {"y": MatMul()(x, build.constant(weights))})
    engine, left = quaver.compile(graph), (255 * random.random((40, 701))).astype(dtype)
    many = engine.run({"x": left})["y"]
    np.testing.assert_allclose(many, left.astype("f8") @ weights, 0, 0 if dtype == "u1" else 0.2)
    for rows in (1, 2, 5, 12, 13):
        assert engine.run({"x": left[:rows]})["y"].tobytes() == many[:rows].tobytes()
