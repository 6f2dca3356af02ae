"""The CPU targets, and which of them this machine can run."""

import functools

import llvmlite.binding as binding

from quaver.codegen.cpu.targets.avx2 import avx2
from quaver.codegen.cpu.targets.portable import portable
from quaver.codegen.cpu.targets.record import Target
from quaver.errors import QuaverError

__all__ = ["Target", "host_target"]


@functools.cache
def host_target(name: str = "cpu") -> Target:
    """The target called "cpu:NAME", or for plain "cpu" the fastest that runs here."""
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    # Without the instruction, each lane of a fused multiply-add is a call to libm.
    targets = [avx2(triple), portable(triple, ["fma"] if features.get("fma") else [])]
    for target in targets:
        missing = [feature for feature in target.features if not features.get(feature)]
        if name == f"cpu:{target.name}" and missing:
            raise QuaverError(f"this CPU cannot run {name}: it lacks {', '.join(missing)}")
        if name in ("cpu", f"cpu:{target.name}") and not missing:
            return target
    known = ", ".join(f"cpu:{target.name}" for target in targets)
    raise QuaverError(f"the target {name!r} is unknown; choose from cpu, {known}")
