"""Compares Quaver with a quantized file's literal meaning, one operator at a time.

A flipped rounding grows from layer to layer, so whole networks cannot be compared to one step.
The model is therefore cut at each 8-bit tensor, and both sides get the same values there.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import quaver
from quaver.formats.onnx import import_model

# For each integer operator, the places of its data's zero point, its weights and their zero point.
OPERANDS = {
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], (2, 3, 5)),
    **dict.fromkeys(["MatMulInteger", "ConvInteger"], (2, 1, 3)),
}


def literal_runner(model):
    """ONNX Runtime with no rewrites, and with unsigned weights, on which it cannot saturate."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # before that, each initializer had to be an input
    stored = {x.name: x for x in copy.graph.initializer if x.data_type == onnx.TensorProto.INT8}
    for index, node in enumerate(copy.graph.node):
        places = OPERANDS.get(node.op_type, ())
        signed = [at < len(node.input) and node.input[at] in stored for at in places]
        for at in places[1:] if signed == [False, True, True] else ():
            shifted = np.asarray(numpy_helper.to_array(stored[node.input[at]]).view(np.uint8) ^ 128)
            node.input[at] = f"unsigned {index} {at}"
            copy.graph.initializer.append(numpy_helper.from_array(shifted, node.input[at]))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(copy.SerializeToString(), options)
    return lambda feed: session.run(None, feed)


def _activations(model):
    """The results of quantizing operators that depend on the inputs."""
    variable = {x.name for x in model.graph.input} - {x.name for x in model.graph.initializer}
    for node in model.graph.node:
        if variable.intersection(node.input):
            variable.update(node.output)
            if node.op_type.startswith(("QLinear", "QGemm")) or node.op_type.endswith(
                "QuantizeLinear"
            ):
                yield node.output[0]


def step_errors(path, feed):
    """The tensors compared, the largest difference in steps, and the share of values off."""
    model = onnx.load(path)
    cuts = list(_activations(model))
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    values = dict(zip(cuts, literal_runner(model)(feed)))
    expected = {name: x for name, x in values.items() if x.dtype.kind != "f"}
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in expected else name for name in node.input]
    given = feed | {f"given {name}": x for name, x in expected.items()}
    del model.graph.input[:]
    for name, x in given.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
    actual = quaver.compile(import_model(model), threads=1, cache=False).run(given)
    errors = [np.abs(actual[name].astype(np.int32) - x) for name, x in expected.items()]
    differing = sum(map(np.count_nonzero, errors)) / sum(x.size for x in errors)
    return len(errors), max(int(x.max()) for x in errors), differing
