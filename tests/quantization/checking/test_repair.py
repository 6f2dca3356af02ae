"""Models that pass the safeguard layer by layer, and fail as a whole."""

import warnings

import numpy as np
import pytest
from support import decibels
from support.small_models import Net, cnn, fidelity, graph_of, integer_layers, relu, saved_bytes

import quaver
from quaver import Config, QuaverError, quantize
from quaver.ir import Graph
from quaver.ops import Gather, LayerNorm, Softmax, TopK, build
from quaver.quantization import QuantizationWarning, collect_statistics
from quaver.quantization.checking import sensitivity
from quaver.quantization.checking.floor import FLOOR

pytestmark = pytest.mark.filterwarnings("error")


def listener(normalised=True):
    net, x = Net(), build.placeholder("x", ["batch", 24, 4])
    y = net.conv(x, 16, "first").inputs[0]
    if normalised:
        y = net.conv(relu(net.conv(relu(LayerNorm(1e-12)(y)), 16, "second")), 8, "third")
    return graph_of(x, y)


def at_levels(levels, seed=1):
    net = Net(seed)
    return [{"x": net.normal(1, 24, 4, scale=level)} for level in levels]


QUIET = at_levels(np.geomspace(0.002, 0.2, 24))


def log_of_energies():
    """Rounding can make a sum of squares negative."""
    net, x = Net(), build.placeholder("x", ["batch", 8, 32])
    mel = net.dense(x, 8, "mel", np.repeat(np.eye(8), 4, axis=0)).inputs[0]
    y = net.dense(build.apply("log", build.add(mel, 1e-6)), 4, "head")
    graph = Graph.of([x], {"y": y, "mel": build.apply("log", mel)})
    return graph, [{"x": np.exp(net.normal(1, 8, 32, scale=5))} for _ in range(12)]


def test_a_good_model_is_left_alone(tmp_path):
    graph, feeds = cnn()
    result = quantize(graph, feeds)
    assert "raised" not in result.metadata
    assert set(result.metadata["mix"].values()) == {"int8"}


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize(
    "levels", [np.geomspace(0.002, 0.2, 24), np.geomspace(0.01, 0.2, 24), [0.2] * 40 + [0.004]]
)
def test_quiet_samples_raise_only_the_layer_that_hears_them(levels, normalised):
    graph, quietest = listener(normalised), at_levels([min(levels)], seed=2)
    result = quantize(graph, at_levels(levels))
    assert fidelity(graph, result, quietest) > 20
    assert {name for name, x in result.metadata["mix"].items() if x != "int8"} == {"first"}
    assert "'y' has only" in result.metadata["raised"]["first"]


@pytest.mark.parametrize("before", [0, 9, 21])
def test_halving_finds_the_guilty_layer_of_a_large_model(before, monkeypatch):
    monkeypatch.setattr(sensitivity, "_WORK", 0)
    monkeypatch.setattr(sensitivity, "_HALVINGS", 5)
    monkeypatch.delattr(sensitivity, "sensitivities")
    net, x = Net(), build.placeholder("x", ["batch", 24, 4])
    normalised = LayerNorm(1e-12)(x)
    branches = [net.conv(normalised, 16, f"sound{n}") for n in range(21)]
    branches.insert(before, LayerNorm(1e-12)(net.conv(x, 16, "guilty").inputs[0]))
    graph = Graph.of([x], {f"y{n}": y for n, y in enumerate(branches)})
    assert list(quantize(graph, QUIET).metadata["raised"]) == ["guilty"]


def test_statistics_are_repaired_as_their_samples_are(tmp_path):
    found = collect_statistics(listener(), QUIET[:9]).merge(
        collect_statistics(listener(), QUIET[9:])
    )
    direct = saved_bytes(quantize(listener(), QUIET), tmp_path)
    assert saved_bytes(quantize(listener(), found), tmp_path) == direct


def test_samples_that_only_check_can_start_a_repair():
    result = quantize(listener(), at_levels([0.2] * 8), checks=QUIET[:2])
    assert list(result.metadata["raised"]) == ["first"]


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (Config(safeguard=None), "turn the `safeguard` on"),
        (Config.relay(skip_conv_layers=[]), "turn the `safeguard` on"),
        (Config(mix={"first": "int8"}), "`min_fidelity`"),
    ],
)
def test_the_users_recipe_stands_with_a_warning(config, advice):
    with pytest.warns(QuantizationWarning, match=f"'y' has only .* 'first'.*{advice}") as caught:
        result = quantize(listener(), QUIET, config)
    assert set(result.metadata["mix"].values()) == {"int8"}
    assert caught[0].filename == __file__


def test_a_layer_that_gives_nan_becomes_float_or_is_an_error(tmp_path):
    graph, feeds = log_of_energies()
    result = quantize(graph, feeds)
    assert integer_layers(result) == {"head"}
    assert fidelity(graph, result, feeds) > 25
    with pytest.raises(QuaverError, match=r"NaN or infinity in '\w+' where.*'mel'"):
        quantize(graph, feeds, Config(safeguard=None), report=tmp_path / "report.json")
    assert not list(tmp_path.iterdir())


def test_nan_and_infinity_that_float_has_too_are_no_fault():
    net, x = Net(), build.placeholder("x", ["batch", 8, 16])
    y = build.add(net.dense(x, 16), build.apply("log", relu(x)))
    graph = Graph.of([x], {"y": y, "root": build.add(y, build.apply("sqrt", x))})
    assert "raised" not in quantize(graph, net.feeds(8, 1, 8, 16)).metadata


def test_a_small_output_counts_beside_a_huge_one():
    net, x = Net(), build.placeholder("x", ["batch", 8, 16])
    weights = net.normal(16, 8)
    nearly = weights + net.normal(16, 8, scale=0.01)
    both = net.dense(x, 16, "fine", np.hstack([weights, nearly])).inputs[0]
    small = build.reduce(
        "sum", build.mul(build.reshape(both, (*x.shape[:2], 2, 8)), [[1.0], [-1]]), [2]
    )
    graph = Graph.of([x], {"huge": build.mul(net.dense(x, 8, "coarse"), 1e6), "y": small})
    feeds = net.feeds(12, 1, 8, 16)
    result = quantize(graph, feeds[2:])
    assert list(result.metadata["raised"]) == ["fine"]
    assert fidelity(graph, result, feeds[:2]) > 20


def test_outputs_of_zeros_and_scores_near_zero_start_no_repair():
    net, x = Net(), build.placeholder("x", ["batch", 16])
    score = net.dense(x, 1)
    graph = Graph.of([x], {"score": score, "zeros": relu(build.add(score, -1e3))})
    assert "raised" not in quantize(graph, net.feeds(1, 500, 16)).metadata


def test_a_small_scalar_input_does_not_make_its_sample_quiet():
    net = Net()
    x, bias = build.placeholder("x", ["batch", 16]), build.placeholder("bias", ["batch", 1])
    graph = Graph.of([x, bias], {"y": build.add(net.dense(x, 1), bias)})
    feed = {"x": net.normal(400, 16), "bias": net.normal(400, 1)}
    assert "raised" not in quantize(graph, feed).metadata


def test_what_a_few_float_layers_cannot_mend_is_warned_of():
    net, x = Net(), build.placeholder("x", ["batch", 16])
    y = x
    for index in range(12):  # each layer magnifies all the error before it
        y = build.apply("sin", build.mul(net.dense(y, 16, f"layer{index}"), 12.0))
    with pytest.warns(QuantizationWarning, match=r"'y' has only .* 'layer\d+'.*`min_fidelity`"):
        result = quantize(graph_of(x, y), net.feeds(1, 8, 16))
    assert len(integer_layers(result)) >= 8


def ranking(scores, x):
    """The outputs of a detector: the best positions, and the input's rows in their order."""
    order = TopK(0, 40)(build.reshape(scores, (64,))).results()[1]
    return Graph.of([x], {"order": order, "rows": Gather(0)(x, order)})


def test_an_order_that_noise_can_change_is_judged_by_its_scores():
    net, x = Net(), build.placeholder("x", [64, 4, 4])
    first = net.conv(x, 16, "first").inputs[0]
    graph = ranking(build.reduce("mean", net.conv(LayerNorm(1e-12)(first), 1, "score"), [1]), x)
    feeds = net.feeds(8, 64, 4, 4)
    result = quantize(graph, feeds)
    assert list(result.outputs) == ["order", "rows"] and "raised" not in result.metadata
    rows = (
        np.stack([quaver.interpret(g, feed)["rows"] for feed in feeds]) for g in (graph, result)
    )
    assert decibels(*rows) < FLOOR
    quiet = [*feeds, {"x": feeds[0]["x"] / 100}]
    assert list(quantize(graph, quiet).metadata["raised"]) == ["first"]


def test_a_state_that_was_always_zero_is_warned_of():
    net = Net()
    x, state = (build.placeholder(name, [1, 8, 4]) for name in ("x", "state"))
    graph = Graph.of([x, state], {"y": build.add(net.conv(x, 4), net.conv(state, 4, "past"))})
    feeds = [feed | {"state": np.zeros((1, 8, 4), "f")} for feed in net.feeds(8, 1, 8, 4)]
    with pytest.warns(QuantizationWarning, match="^'state' had the same value"):
        quantize(graph, feeds)
    quantize(graph, feeds, Config(exclude="past"))
    varied = {"x": feeds[0]["x"], "state": feeds[1]["x"]}
    with pytest.warns(QuantizationWarning, match="all 5 calibration samples are the same"):
        quantize(graph, [varied] * 5)


MAGNIFIERS = [
    lambda x: build.apply("log", build.add(build.mul(x, x), 1e-6)),
    lambda x: build.apply("sqrt", build.add(relu(x), 1e-9)),
    lambda x: build.div(1.0, build.add(build.apply("abs", x), 1e-3)),
    lambda x: build.apply("exp", build.apply("min", x, 12.0)),
    lambda x: build.apply("sin", build.mul(x, 30.0)),
    lambda x: Softmax()(build.mul(x, 40.0)),
    LayerNorm(1e-12),
    relu,
]


def awkward_model(seed):
    net, x = Net(seed), build.placeholder("x", ["batch", 6, 8])
    random, y = net.random, x
    is_positive = random.random() < 0.3
    for index in range(random.integers(1, 4)):
        weights = net.normal(8, 8) * 10 ** random.uniform(-1.5, 1, random.choice([1, 8]))
        weights = np.abs(weights) if is_positive and not index else weights
        if random.random() < 0.5:
            y = net.dense(y, 8, f"layer{index}", weights)
        else:
            y = net.conv(y, 8, f"layer{index}", weights=np.stack([weights.T] * 3, 1))
        if is_positive and not index:
            y = build.apply("log", y.inputs[0])
        y = MAGNIFIERS[random.integers(len(MAGNIFIERS))](y)
    channels = 10 ** random.uniform(-random.choice([0, 4]), 0, 8)
    levels = 10 ** random.uniform(-random.choice([0, 3]), 0, 12)
    samples = [
        net.normal(1, 6, 8) * channels * level + random.choice([0, 0, 0, 9]) for level in levels
    ]
    return graph_of(x, y), [{"x": (x**2 if is_positive else x).astype("f")} for x in samples]


@pytest.mark.parametrize("seed", range(30))
def test_any_model_is_finite_and_above_the_floor_or_warned_of(seed):
    graph, feeds = awkward_model(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = quantize(graph, feeds)
    assert {x.category for x in caught} <= {QuantizationWarning}
    assert all(np.isfinite(quaver.interpret(result, feed)["y"]).all() for feed in feeds)
    is_warned_of = any("under the floor" in str(x.message) for x in caught)
    assert is_warned_of or fidelity(graph, result, feeds) >= FLOOR
