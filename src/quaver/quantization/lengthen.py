"""Long samples made of short ones.

Late positions have their own embeddings, and attention over many tokens gives other averages.
Corrections that were fitted to short sentences alone would cost a long text several dB.
"""

from collections.abc import Callable, Iterable

import numpy as np

from quaver.errors import InputError
from quaver.evaluate.padding import Padding
from quaver.ir import Feed, Graph

_LENGTHS = (512, 256, 128)
_COUNT = 3


def long_samples(
    graph: Graph, samples: Iterable[Feed], run: Callable[[Feed], object]
) -> list[Feed]:
    """Empty unless the model takes tokens, and `run` accepts twice the samples' length."""
    shapes = {node.shape for node in graph.inputs.values()}
    shape = shapes.pop() if len(shapes) == 1 else ()
    takes_tokens = all(node.dtype.kind in "iub" for node in graph.inputs.values())
    if len(shape) != 2 or isinstance(shape[1], int) or not takes_tokens:
        return []
    padding, first = Padding(graph), next(iter(graph.inputs))
    whole = [x for x in samples if all(real.all() for real in padding.tokens(x).values())]
    whole = [x for x in whole if x[first].shape[1] > 2]
    longest = max((x[first].shape[1] for x in whole), default=_LENGTHS[0])
    for length in (length for length in _LENGTHS if length >= 2 * longest):
        starts = sorted({len(whole) * index // _COUNT for index in range(_COUNT)})
        joined = [_joined(whole[start:] + whole[:start], length) for start in starts]
        try:
            run(joined[0])
        except InputError:  # more positions than the model has
            continue
        return joined
    return []


def _joined(samples: list[Feed], length: int) -> Feed:
    """One sample's first and last tokens, which usually are markers, around everyone's middle."""
    feed = {}
    for name, first in samples[0].items():
        middle = np.concatenate([sample[name][:, 1:-1] for sample in samples], axis=1)
        middle = middle[:, np.arange(length - 2) % middle.shape[1]]
        feed[name] = np.concatenate([first[:, :1], middle, first[:, -1:]], axis=1)
    return feed
