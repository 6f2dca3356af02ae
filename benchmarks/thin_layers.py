"""Layers with little arithmetic for each byte, where int8 often loses to float.

python benchmarks/thin_layers.py
"""

import numpy as np

import quaver
from quaver.ops import Clip, Conv, Window, build

RANDOM = np.random.default_rng(0)


def convolve(x, outputs, size, stride=1, dilation=1, groups=1):
    rank = x.rank - 2
    padding = [size // 2 * dilation] * rank
    window = Window.of([size] * rank, [stride] * rank, [dilation] * rank, padding, padding)
    filters = RANDOM.normal(size=(outputs, *window.size, x.shape[-1] // groups))
    filters /= np.sqrt(filters[0].size)
    return Clip(0, None)(Conv(window, groups)(x, build.constant(filters, x.dtype)))


def strided(x):
    for _ in range(5):
        x = convolve(x, 16, 3, stride=2)
    return x


CASES = {
    "five thin strided 3x3": ((1, 3, 224, 224), strided),
    "dilated 1-D": ((1, 64, 8192), lambda x: convolve(x, 64, 7, dilation=3)),
    "depthwise, then 1x1": (
        (1, 32, 112, 112),
        lambda x: convolve(convolve(x, 32, 3, groups=32), 16, 1),
    ),
}

if __name__ == "__main__":
    for name, (shape, layers) in CASES.items():
        x = build.placeholder("x", shape)
        graph = quaver.Graph.of([x], {"y": build.channels_first(layers(build.channels_last(x)))})
        feeds = [{"x": RANDOM.normal(size=shape).astype("f4")} for _ in range(4)]
        engines = [quaver.compile(g, cache=False) for g in (graph, quaver.quantize(graph, feeds))]
        rounds = [[e.benchmark(feeds[0], repeat=100).median for e in engines] for _ in range(5)]
        floating, integer = 1e3 * np.median(rounds, axis=0)
        print(f"{name}: float {floating:.3f} ms, int8 {integer:.3f} ms")
