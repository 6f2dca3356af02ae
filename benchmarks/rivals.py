"""ONNX Runtime and OpenVINO, in float and int8, set up as their own guides advise."""

import logging
import os

os.environ.setdefault("NNCF_CI", "1")  # these two turn off OpenVINO's usage reporting
os.environ.setdefault("CI", "true")

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

logging.getLogger().setLevel(logging.ERROR)  # ONNX Runtime's quantizer gives advice there


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


class Rivals:
    """Each method returns a function from a feed to the list of outputs."""

    def __init__(self, model, feeds, transformer, threads, folder):
        self.model, self.feeds, self.transformer = str(model), feeds, transformer
        self.threads, self.folder = threads, folder

    def builders(self):
        # Dynamic quantization is ONNX Runtime's advice for transformers. For CNNs, unsigned
        # weights are its way to keep all 8 bits on a CPU without VNNI.
        third = (
            {"ort-int8-dynamic": self.ort_dynamic}
            if self.transformer
            else {"ort-int8-unsigned": lambda: self.ort_static(unsigned=True)}
        )
        return {
            "ort-float": self.ort_float,
            "ort-int8": self.ort_static,
            **third,
            "openvino-float": self.openvino_float,
            "openvino-int8": self.openvino_int8,
        }

    def _session(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

    def ort_float(self):
        return self._session(self.model)

    def ort_static(self, unsigned=False):
        model = onnx.load(self.model)
        if max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx")) < 13:
            model = onnx.version_converter.convert_version(model, 13)  # for per-channel scales
        path = self.folder / f"static-{'unsigned' if unsigned else 'signed'}.onnx"
        types = quantization.QuantType
        quantization.quantize_static(
            model,
            path,
            _Reader(self.feeds),
            op_types_to_quantize=["Conv", "Gemm", "MatMul"] if self.transformer else None,
            per_channel=True,
            activation_type=types.QUInt8,
            weight_type=types.QUInt8 if unsigned else types.QInt8,
            reduce_range=not unsigned and _signed_weights_saturate(),
        )
        return self._session(path)

    def ort_dynamic(self):
        fused, path = self.folder / "fused.onnx", self.folder / "dynamic.onnx"
        optimize_model(self.model, opt_level=0).save_model_to_file(str(fused))
        quantization.quantize_dynamic(
            fused,
            path,
            op_types_to_quantize=["Attention", "MatMul"],
            per_channel=True,
            reduce_range=_signed_weights_saturate(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return self._session(path)

    def _request(self, model):
        import openvino

        settings = {
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": "f32",  # or it would pick bfloat16 where it can
            "PERFORMANCE_HINT": "LATENCY",
        }
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        return lambda feed: list(request.infer(feed).to_tuple())

    def openvino_float(self):
        return self._request(self.model)

    def openvino_int8(self):
        import nncf
        import openvino

        nncf.set_log_level(logging.ERROR)
        quantized = nncf.quantize(
            openvino.Core().read_model(self.model),
            nncf.Dataset(self.feeds),
            model_type=nncf.ModelType.TRANSFORMER if self.transformer else None,
            subset_size=len(self.feeds),
        )
        return self._request(quantized)


def _signed_weights_saturate():
    """On x86 without VNNI, ONNX Runtime sums pairs of products in 16 bits."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return bool(features.get("sse2")) and not (
        features.get("avxvnni") or features.get("avx512vnni")
    )
