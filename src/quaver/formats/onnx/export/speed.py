"""Why an exported file may be no faster on ONNX Runtime than the model that it came from."""

from collections.abc import Iterator

from quaver.formats.onnx.export.closing import is_open
from quaver.ir import Graph, dims
from quaver.ops import Loop
from quaver.passes.integer.precision import assumed_sizes, work
from quaver.passes.subgraphs import with_subgraphs

_MOST_IN_FLOAT = 0.25  # of the work; past this, the QDQ pairs cost more than the integers gain
_LEAST_DEPTH = 200  # multiply-adds for each sum; docs/pre-quantized.md has the measurements


def obstacles(integer: Graph, fusible: Graph, profile: str) -> Iterator[str]:
    """From the graph in integers, and with its products spelt as the file has them."""
    loops = [x.op for g in with_subgraphs(integer) for x in g.nodes if isinstance(x.op, Loop)]
    if any(work(loop.body) for loop in loops):
        yield "run each recurrent layer as a Loop, many times slower than its own LSTM or GRU"

    counts = work(fusible)
    in_float = sum(counts.get(node, 0) for node in fusible.nodes if is_open(fusible, node))
    if in_float > _MOST_IN_FLOAT * sum(counts.values()):
        advice = " (try the profile 'onnxruntime')" if profile == "default" else ""
        yield (
            f"do {in_float / sum(counts.values()):.0%} of the multiply-adds in float, because no "
            f"quantize follows their convolutions at once{advice}"
        )

    counts, sizes = work(integer), assumed_sizes(integer)
    products = [node for node, count in counts.items() if count and node.dtype.kind != "f"]
    sums = sum(dims.evaluate(node.type.size, sizes) for node in products)
    if sums and (depth := sum(counts[node] for node in products) / sums) < _LEAST_DEPTH:
        yield (
            f"gain little from integer layers of only {depth:.0f} multiply-adds for each result, "
            "as it makes a pass over memory for each operator between them"
        )
