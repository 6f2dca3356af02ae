"""Raises the precision of the few layers that put a model under the floor.

A budget's search trusts each layer's own error to say what a finer format would gain. Here that
estimate has already failed, or the safeguard would have acted. So each round measures every layer's
effect on the samples that fail, takes the guilty ones a long step up, and checks again.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quaver.errors import QuaverError
from quaver.quantization.checking.check import Checked, Checker
from quaver.quantization.checking.sensitivity import RUINED, largest_sensitivities, work_of
from quaver.quantization.errors import warn
from quaver.quantization.measuring.probe import Runner
from quaver.quantization.parameters.quantizer import FakeQuantizer
from quaver.quantization.planning.layers import Layer

_ROUNDS = 4
_MARGIN = 4.0  # dB above the floor, for samples that were not seen
_AMPLE = 10**-2.6  # with more noise than this left, a layer that makes most of it is raised too
_WORTHWHILE = 3.0  # dB: a repair that fails is undone unless it gained this much
_FEW_LAYERS = 4  # may go to float, or a quarter of them if that is more
_SAMPLES = 6  # to measure the layers' effects on


@dataclass(frozen=True)
class Repaired:
    checked: Checked
    raised: Sequence[Layer]


def check_and_repair(
    quantizer: FakeQuantizer, layers: Sequence[Layer], checker: Checker, runner: Runner
) -> Repaired:
    """Warns of what stays under the floor, and refuses a model whose outputs are not finite."""
    config = quantizer.config
    first = best = latest = checker.check(layers)
    may_repair = config.safeguard is not None
    blamed: list[str] = []
    for _ in range(_ROUNDS if may_repair else 1):
        if latest.is_sound:
            break
        effects = _effects(quantizer, latest, checker, runner)
        if not effects:  # only an annotation rule has quantized anything
            break
        if latest is best:
            blamed = _most_to_blame(effects)
        raised = _raise_guilty(quantizer, latest, first.layers, effects) if may_repair else {}
        if not raised:
            break
        latest = checker.check([raised.get(layer.name, layer) for layer in latest.layers])
        if latest.is_sound or latest.shortfall < best.shortfall - _WORTHWHILE:
            best = latest
    if not best.is_sound:
        floats = {layer.name for layer in best.layers if layer.is_float}
        _complain(best, [name for name in blamed if name not in floats] or blamed, may_repair)
    return Repaired(best, [new for old, new in zip(layers, best.layers) if new != old])


def _effects(
    quantizer: FakeQuantizer, checked: Checked, checker: Checker, runner: Runner
) -> dict[str, float]:
    """Each layer's noise in the outputs that fail, on the samples where they fail worst."""
    positions = [i for i, sample in enumerate(checked.comparison.samples) if sample.not_finite]
    in_turn = itertools.zip_longest(*(miss.samples for miss in checked.misses))
    positions += [int(position) for row in in_turn for position in row if position is not None]
    feeds = [checker.sample(position) for position in list(dict.fromkeys(positions))[:_SAMPLES]]
    parts = {miss.part for miss in checked.misses}
    plan = quantizer.plan(checked.layers)
    return largest_sensitivities(quantizer, plan, runner, feeds, parts)


def _most_to_blame(effects: dict[str, float]) -> list[str]:
    ranked = sorted(effects, key=lambda name: -effects[name])
    return [name for name in ranked[:3] if effects[name] >= effects[ranked[0]] / 10]


def _raise_guilty(
    quantizer: FakeQuantizer, checked: Checked, original: Sequence[Layer], effects: dict[str, float]
) -> dict[str, Layer]:
    """By name, at their new precision."""
    layers = {layer.name: layer for layer in checked.layers}
    free = [name for name in effects if not layers[name].is_pinned]
    # Sixteen bits may keep these samples finite, and not the next.
    if ruinous := [name for name in free if effects[name] >= RUINED]:
        reason = "in integers it made the model's outputs NaN or infinite"
        return {name: layers[name].in_float(reason) for name in ruinous}

    total = sum(effects.values())
    if checked.comparison.not_finite:  # by several layers together
        reason = "in integers it helped to make the model's outputs NaN or infinite"
        enough = total / 10
    else:
        miss = checked.misses[0]
        reason = f"raised because {miss}"
        enough = total * 10 ** (-(miss.shortfall + _MARGIN) / 10)
    # Noise that is small beside that of the user's own precisions is not worth removing.
    enough = max(enough, 1.25 * sum(effects[name] for name in effects if name not in free))
    made_float = sum(
        new.is_float and not old.is_float for old, new in zip(original, checked.layers)
    )
    floats_left = max(_FEW_LAYERS, len(original) // 4) - made_float
    if quantizer.config.partition == "fully_integral":
        floats_left = 0

    work, raised, left = work_of(quantizer), {}, total
    cheap = sum(work.values()) / len(work) / 10 + 1  # smaller layers are all about as cheap
    for name in sorted(free, key=lambda x: -effects[x] / max(work[layers[x].node], cheap)):
        layer, dominates = layers[name], left > _AMPLE and effects[name] > left / 2
        if left <= enough and not dominates:
            continue
        if layer.is_int4:
            raised[name] = replace(layer, precision="int8", reason=reason)
        elif layer.has_filters and not layer.is_wide and quantizer.config.input_width <= 8:
            raised[name] = replace(layer, precision="int16", reason=reason)
        elif floats_left > 0:
            raised[name], floats_left = layer.in_float(reason), floats_left - 1
        else:
            continue
        left -= effects[name]
    return raised


def _complain(checked: Checked, blamed: list[str], was_repaired: bool) -> None:
    names, them = ", ".join(map(repr, blamed)), "it" if len(blamed) == 1 else "them"
    advice = f"most of the error comes from {names}; keep {them} float with `exclude`"
    if not blamed:
        advice = "no layer is quantized, so look at the annotation `rules`"
    elif was_repaired:
        advice += ", or let `min_fidelity` search for a mix"
    else:
        advice += ", or turn the `safeguard` on to have the model repaired"
    if outputs := checked.comparison.not_finite:
        raise QuaverError(
            f"the quantized model gives NaN or infinity in {outputs[0]!r} where the float one "
            f"does not; {advice}"
        )
    miss = checked.misses[0]
    others = len({x.part for x in checked.misses}) - 1
    also = f" (and {others} more)" if others else ""
    warn(f"the output {miss}{also}, under the floor of {miss.floor:g} dB; {advice}")
