"""The forms in which convolutions stage their input: planes of patches, and depthwise lines."""

import numpy as np
import pytest
from support.cpu.stand_ins import standing_in
from support.guarded import assert_exact
from support.kernel_cases import at_the_bound, declared, extreme

import quaver
from quaver.ir import Graph
from quaver.ops import Conv, Window, build


def convolution(rng, x, filters, stride, groups=1, zero=None):
    """With random padding, which may also crop."""
    before, after = rng.choice([0, 1, 2, -1], (2, 2)).tolist()
    window = Window.of(filters.shape[1:3], stride, before=before, after=after)
    zero = int(extreme(rng, (), x.dtype)) if zero is None else zero
    node = declared(rng, "x", x, fixed=[-1])
    result = Conv(window, groups, zero)(node, build.constant(filters))
    return Graph.of([node], {"y": result}), {"x": x}


@pytest.mark.parametrize("seed", range(16))
def test_depthwise_with_four_taps_in_a_dot(seed):
    rng = np.random.default_rng(seed)
    taps, stride = [2, 3, 4, 5, 7, 9, 3, 5][seed % 8], seed // 4 + 1
    channels = int(rng.choice([16, 17, 43, 64, 100]))
    x = extreme(rng, (2, 7, taps + int(rng.integers(2, 20)), channels), rng.choice(["u1", "i1"]))
    filters = extreme(rng, (channels, int(rng.choice([1, 3, 5])), taps, 1), "i1")
    graph, feed = convolution(rng, x, filters, [int(rng.integers(1, 3)), stride], channels)
    with standing_in("cpu:" + ["avx512vnni", "avxvnni", "dotprod"][seed % 3]):
        assert_exact(graph, feed)
        [kernel] = quaver.compile(graph).profile(feed)
    assert kernel.kind.endswith(("depthwise u8i8", "depthwise i8i8"))


@pytest.mark.parametrize("zero", [-5, 300])
def test_depthwise_padding_with_a_zero_point_beyond_the_type(zero):
    rng = np.random.default_rng(1)
    x, filters = extreme(rng, (1, 6, 6, 16), "u1"), extreme(rng, (16, 3, 3, 1), "i1")
    with standing_in("cpu:avx512vnni"):
        assert_exact(*convolution(rng, x, filters, [1, 1], 16, zero))


@pytest.mark.parametrize("seed", range(16))
def test_patches_of_bounded_weights(seed):
    """A line of taps may or may not hold whole groups, and a stride may skip pixels."""
    rng = np.random.default_rng(seed)
    channels, width = [(16, 3), (8, 2), (8, 3), (4, 5), (3, 7), (32, 1), (20, 4), (48, 5)][seed % 8]
    x = extreme(rng, (2, 6, width + int(rng.integers(2, 30)), channels), "u1")
    filters = at_the_bound(rng, 24, 2 * width * channels, 8).reshape(24, 2, width, channels)
    with standing_in("cpu:" + ["avx2", "avx512", "avx512vnni", "i8mm", "amx"][seed % 5]):
        assert_exact(*convolution(rng, x, filters, [1, int(rng.integers(1, 5))]))
