"""Exported models are standard ONNX, mean the same, and have the shapes that runtimes fuse."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import decibels, oracle
from support.models import assert_same
from support.sketch import Sketch, assert_within_a_step, f32, i8, ints, u8

import quaver
from quaver.errors import ModelError, QuaverError
from quaver.formats.onnx import export
from quaver.formats.onnx.export import export_model
from quaver.passes.integer import integer_mac_share


def normal(s, *shape):
    return s.random.normal(0, 0.3, shape).astype(f32)


def exported(graph, profile="default"):
    model = export_model(graph, profile)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return model


def optimised(model, feed, folder):
    """ONNX Runtime's outputs with its fusions on, and the operators that it then runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    nodes = onnx.load(folder / "optimised.onnx").graph.node
    return session.run(None, feed)[0], Counter(node.op_type for node in nodes)


@pytest.fixture(scope="module")
def cnn():
    s = Sketch()
    x = s.input(normal(s, 4, 3, 12, 12), ("batch", 3, "height", "width"))
    x = s.op("Relu", s.op("Conv", x, normal(s, 16, 3, 3, 3), normal(s, 16), pads=[1] * 4))
    x = s.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    inner = s.op("Conv", x, normal(s, 16, 16, 3, 3), normal(s, 16), pads=[1] * 4)
    inner = s.op(
        "Conv", s.op("Clip", inner, f32(0), f32(2)), normal(s, 16, 16, 1, 1), normal(s, 16)
    )
    x = s.op("Conv", s.op("Relu", s.op("Add", x, inner)), normal(s, 16, 16, 1, 1), strides=[2, 2])
    return s.graph(s.op("GlobalAveragePool", x)), s.feed


@pytest.fixture(scope="module")
def dense():
    s = Sketch()
    x = s.input(normal(s, 2, 24, 64), ("batch", "length", 64))
    x = s.op("LayerNormalization", x, normal(s, 64), normal(s, 64))
    x = s.op("Gelu", s.op("Add", s.op("MatMul", x, normal(s, 64, 96)), normal(s, 96)))
    return s.graph(s.op("MatMul", x, normal(s, 96, 64))), s.feed


def test_static_scales_fuse_into_integer_kernels(cnn, tmp_path):
    graph, feed = cnn
    int8 = quaver.quantize(graph, [feed])
    (expected,) = quaver.interpret(int8, feed).values()
    actual, operators = optimised(exported(int8), feed, tmp_path)
    assert integer_mac_share(int8) == 1
    assert operators["QLinearConv"] + operators["MatMulIntegerToFloat"] == 4
    assert decibels(expected, actual) > 45


@pytest.fixture(scope="module")
def silu_cnn():
    s = Sketch()
    x = s.op("Conv", s.input(normal(s, 8, 32, 12, 12)), normal(s, 32, 32, 3, 3), pads=[1] * 4)
    for is_residual in (False, True, False):
        y = s.op("Conv", x, normal(s, 32, 32, 3, 3) / 4, normal(s, 32), pads=[1] * 4)
        y = s.op("Mul", y, s.op("Sigmoid", y))
        x = s.op("Add", x, y) if is_residual else y
    graph = s.graph(s.op("Conv", x, normal(s, 32, 32, 1, 1)))
    return quaver.quantize(graph, [s.feed]), s.feed


def test_the_onnxruntime_profile_makes_convolutions_before_silu_integer(silu_cnn, tmp_path):
    int8, feed = silu_cnn
    (expected,) = quaver.interpret(int8, feed).values()
    assert optimised(exported(int8), feed, tmp_path)[1]["QLinearConv"] == 1
    actual, operators = optimised(exported(int8, "onnxruntime"), feed, tmp_path)
    assert operators["QLinearConv"] == 4
    assert decibels(expected, actual) > 25


@pytest.mark.filterwarnings("error")
def test_an_export_that_will_run_in_float_is_reported(silu_cnn, dense, tmp_path):
    with pytest.warns(UserWarning, match="73% of the multiply-adds in float.*'onnxruntime'"):
        quaver.save(silu_cnn[0], tmp_path / "slow.onnx")
    quaver.save(silu_cnn[0], tmp_path / "fused.onnx", profile="onnxruntime")
    quaver.save(dense[0], tmp_path / "float.onnx")


def test_thin_layers_and_recurrence_are_reported(cnn, tmp_path):
    with pytest.warns(UserWarning, match=r"layers of only \d\d multiply-adds"):
        quaver.save(quaver.quantize(cnn[0], [cnn[1]]), tmp_path / "thin.onnx")
    s = Sketch()
    x = s.input(normal(s, 5, 1, 4), ("length", 1, 4))
    y = s.op("GRU", x, normal(s, 1, 24, 4), normal(s, 1, 24, 8), hidden_size=8)
    with pytest.warns(UserWarning, match="each recurrent layer as a Loop"):
        quaver.save(s.graph(y), tmp_path / "recurrent.onnx")


def test_a_convolution_whose_pixels_have_scales_becomes_a_matmul(tmp_path):
    s = Sketch()
    x = s.input(normal(s, 2, 32, 6, 5), ("batch", 32, "height", "width"))
    y = s.op("Conv", x, normal(s, 24, 32, 1, 1), normal(s, 24))
    int8 = quaver.quantize(s.graph(y), [s.feed], quaver.Config(activations="rows"))
    (expected,) = quaver.interpret(int8, s.feed).values()
    model = exported(int8)
    operators = Counter(node.op_type for node in model.graph.node)
    assert (operators["MatMulInteger"], operators["ConvInteger"]) == (1, 0)
    assert decibels(expected, optimised(model, s.feed, tmp_path)[0]) > 55


def test_upsampling_gathers_whole_pixels():
    s = Sketch()
    x = s.op("Conv", s.input(normal(s, 1, 3, 4, 4), (1, 3, "h", "w")), normal(s, 8, 3, 1, 1))
    x = s.op("Resize", x, "", np.array([1, 1, 2, 2], f32), mode="nearest")
    graph = s.graph(s.op("Conv", x, normal(s, 8, 8, 3, 3)))
    model = exported(graph)
    gathers = [node for node in model.graph.node if node.op_type == "Gather"]
    assert [axis.i for node in gathers for axis in node.attribute] == [1, 2]
    (actual,), (expected,) = (
        oracle(model, s.feed).values(),
        quaver.interpret(graph, s.feed).values(),
    )
    assert decibels(expected, actual) > 100


def test_row_scales_are_spelt_around_an_integer_matmul(dense, tmp_path):
    graph, feed = dense
    int8 = quaver.quantize(graph, [feed], quaver.Config(activations="rows"))
    model = exported(int8)
    assert Counter(node.op_type for node in model.graph.node)["MatMulInteger"] == 2
    other = {"x0": np.concatenate([feed["x0"][:1, :7]] * 3) * f32(9)}
    (expected,) = quaver.interpret(int8, other).values()
    assert decibels(expected, optimised(model, other, tmp_path)[0]) > 55
    with pytest.raises(ModelError, match="static 8-bit activations"):
        export_model(int8, "tensorrt")


def test_names_and_dynamic_sizes_are_kept(cnn, tmp_path):
    graph, feed = cnn
    quaver.save(graph, tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    (given,), (result,) = model.graph.input, model.graph.output
    assert [given.name, result.name] == [*graph.inputs, *graph.outputs]
    sizes = [dim.dim_param or dim.dim_value for dim in given.type.tensor_type.shape.dim]
    assert sizes == ["batch", 3, "height", "width"]
    assert "Transpose" not in {node.op_type for node in model.graph.node}
    other = {"x0": feed["x0"][:1, :, :9]}
    assert_within_a_step(oracle(model, other), quaver.interpret(graph, other), 0)


@pytest.mark.parametrize("dtype", [u8, i8])
def test_full_range_weights_do_not_saturate_in_onnx_runtime(dtype, tmp_path):
    s = Sketch()
    x = s.dq(s.q(s.input(np.full((1, 32, 4, 4), 9, f32)), 0.01, dtype(0)), 0.01, dtype(0))
    y = s.op("Conv", x, s.dq(np.full((16, 32, 1, 1), 127, i8), 0.01, i8(0)))
    graph = s.graph(y := s.q(y, 1, u8(0)))
    actual, operators = optimised(exported(graph), s.feed, tmp_path)
    assert operators["QLinearConv"] == 1
    np.testing.assert_array_equal(actual, oracle(s.model(y), s.feed)[y])


@pytest.mark.parametrize("symmetric", [True, False])
def test_tensorrt_profile_is_symmetric_with_float_biases(cnn, symmetric, recwarn):
    graph, feed = cnn
    int8 = quaver.quantize(
        graph, [feed], quaver.Config(input_type="int8" if symmetric else "uint8")
    )
    recwarn.clear()
    model = exported(int8, "tensorrt")
    assert any("made symmetric" in str(warning.message) for warning in recwarn) != symmetric
    stored = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    makers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = (stored[name] for name in node.input[1:])
            assert (scale > 0).all() and zero.dtype == i8 and not zero.any()
        if node.op_type == "DequantizeLinear" and node.input[0] in makers:
            assert makers[node.input[0]].input[1:] == node.input[1:]
        if node.op_type == "Conv":
            assert [makers[name].op_type for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert all(stored[name].dtype == f32 for name in node.input[2:])
    ((name, expected),) = quaver.interpret(int8, feed).items()
    assert decibels(expected, oracle(model, feed)[name]) > (50 if symmetric else 30)


def test_an_old_opset_is_raised_and_softmax_keeps_its_meaning():
    s = Sketch(opset=11)
    y = s.op("Conv", s.input(normal(s, 8, 16, 5, 5)), normal(s, 16, 16, 3, 3))
    y = s.op("Softmax", y, axis=1)
    model = exported(quaver.quantize(s.graph(y), [s.feed]))
    assert model.opset_import[0].version >= 13
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    assert decibels(oracle(s.model(y), s.feed)[y], oracle(model, s.feed)[y]) > 25


def test_large_weights_go_to_a_file_beside_the_model(dense, tmp_path, monkeypatch):
    graph, feed = dense
    monkeypatch.setattr(export, "INLINE_LIMIT", 1000)
    quaver.save(graph, path := tmp_path / "model.onnx")
    assert path.stat().st_size < 64 * 96 * 4 < (tmp_path / "model.onnx.data").stat().st_size
    onnx.checker.check_model(path, full_check=True)
    expected = quaver.interpret(graph, feed)
    assert_within_a_step(oracle(onnx.load(path), feed), expected, 0)
    assert_within_a_step(quaver.interpret(quaver.load(path), feed), expected, 0)


def test_an_unknown_profile_is_refused(dense):
    with pytest.raises(QuaverError, match="onnxruntime or tensorrt"):
        export_model(dense[0], "trt")


def body(s, build, inputs=()):
    """A subgraph of the nodes that `build` adds."""
    start = len(s.nodes)
    outputs = list(map(helper.make_empty_tensor_value_info, build()))
    nodes = s.nodes[start:]
    s.nodes[start:] = [
        helper.make_node("Constant", [], [f"unused{n}"], value_int=0)
        for n in range(start, len(s.nodes))
    ]
    return helper.make_graph(nodes, "body", inputs, outputs)


def branch(s, x):
    flag = s.op("Greater", s.op("ReduceSum", x, keepdims=0), f32(-1e9))
    quantized = body(
        s,
        lambda: [s.op("MatMul", s.dq(s.q(x, 0.01, u8(128)), 0.01, u8(128)), s.filters((6, 6), 1))],
    )
    return s.op("If", flag, then_branch=quantized, else_branch=body(s, lambda: [s.op("Neg", x)]))


def loop(s, x):
    kinds = {
        "i": (TensorProto.INT64, []),
        "go": (TensorProto.BOOL, []),
        "y": (TensorProto.FLOAT, None),
    }
    inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()]
    steps = body(
        s,
        lambda: [s.op("Identity", "go"), s.op("MatMul", "y", normal(s, 6, 6)), s.op("Add", "y", x)],
        inputs,
    )
    return s.op("Loop", np.array(3), np.array(True), x, body=steps, outputs=2)[1]


def detection(s, x):
    boxes, scores = (
        s.op("Reshape", x, ints(1, -1, 4)),
        s.op("Reshape", s.op("ReduceMax", x, ints(1)), ints(1, 1, -1)),
    )
    kept = s.op("NonMaxSuppression", boxes, scores, ints(5), f32(0.3))
    return s.op("Gather", boxes, s.op("Gather", kept, np.array(2), axis=1), axis=1)


FLOAT = {
    "if": branch,
    "loop": loop,
    "suppression": detection,
    "non-zero": lambda s, x: s.op("NonZero", s.op("Relu", x)),
    "unique": lambda s, x: s.op("Unique", s.op("Sign", x)),
    "size from data": lambda s, x: s.op(
        "Slice", x, ints(0), s.op("Neg", s.input(ints(2))), ints(3)
    ),
    "scatter": lambda s, x: s.op("ScatterND", x, ints([1]), normal(s, 1, 4, 7, 6), reduction="add"),
    "running sum": lambda s, x: s.op("CumSum", x, np.array(2), reverse=1),
    "fourier": lambda s, x: s.op("DFT", s.op("Reshape", x, ints(2, -1, 2))),
    "regions": lambda s, x: s.op(
        "RoiAlign", x, np.array([[0.5, 1, 4, 5]], f32), ints(1), output_height=2
    ),
    "same padding": lambda s, x: s.op(
        "Conv", x, normal(s, 3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    "transposed": lambda s, x: s.op(
        "ConvTranspose",
        x,
        normal(s, 4, 3, 2, 3),
        normal(s, 6),
        group=2,
        strides=[3, 2],
        pads=[1, 0, 0, 2],
        output_padding=[2, 1],
    ),
    "ceil mode": lambda s, x: s.op(
        "AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1
    ),
    "dilated pool": lambda s, x: s.op(
        "MaxPool", x, kernel_shape=[2, 2], dilations=[2, 1], pads=[1] * 4
    ),
    "resize": lambda s, x: s.op("Resize", x, "", np.array([1, 1, 2, 1.5], f32), mode="linear"),
    "reflect": lambda s, x: s.op("Pad", x, ints(0, 0, 2, 1, 0, 0, 1, 2), mode="reflect"),
    "activations": lambda s, x: s.op("Softplus", s.op("Elu", s.op("Gelu", x, approximate="tanh"))),
}


@pytest.mark.parametrize("name", FLOAT)
def test_other_operators_keep_their_meaning(name):
    s = Sketch()
    y = FLOAT[name](s, s.input(normal(s, 2, 4, 7, 6), ("batch", 4, "height", 6)))
    graph = quaver.to_integer(s.graph(y))
    assert integer_mac_share(graph) == (name == "if")
    assert_within_a_step(oracle(exported(graph), s.feed), oracle(s.model(y), s.feed), 0)


@pytest.mark.parametrize("step", [-1, -2, -3, 2])
@pytest.mark.parametrize(("start", "end"), [(-1, 5), (-1, -99), (3, 1), (0, 99), (2, 2)])
def test_slices_keep_their_ends(start, end, step):
    s = Sketch()
    y = s.op("Slice", s.input(normal(s, 4), ("n",)), ints(start), ints(end), ints(0), ints(step))
    assert_same(oracle(s.model(y), s.feed), oracle(exported(s.graph(y)), s.feed))


def test_activations_keep_the_digits_of_small_results():
    s = Sketch()
    x = np.concatenate([-np.logspace(-9, 1.5, 200), np.logspace(-9, 1.5, 200)]).astype(f32)
    soft, elu = s.op("Softplus", name := s.input(x)), s.op("Elu", name)
    results = oracle(exported(s.graph(soft, elu)), s.feed)
    np.testing.assert_allclose(results[soft], np.logaddexp(x, 0.0, dtype=float), 5e-5)
    np.testing.assert_allclose(results[elu], np.where(x < 0, np.expm1(x, dtype=float), x), 5e-5)


def test_an_empty_result_divides_nothing_by_zero():
    s = Sketch()
    x = s.input(np.zeros((3, 2), f32))
    rows = s.op("Compress", x, s.input(np.zeros(3, bool)), axis=0)
    y = s.op("Reshape", rows, s.input(ints(2, 0)), allowzero=1)
    assert_same(oracle(s.model(y), s.feed), oracle(exported(s.graph(y)), s.feed))


def test_a_dilated_average_needs_its_channels_pinned():
    s = Sketch()
    x = s.input(normal(s, 1, 2, 6, 6), (1, "channels", 6, 6))
    y = s.op("AveragePool", x, kernel_shape=[2, 2], dilations=[2, 2])
    with pytest.raises(ModelError, match="pin the size channels"):
        export_model(s.graph(y))
