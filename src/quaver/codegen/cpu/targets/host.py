"""What this machine's CPU can do, by LLVM's names for features."""

import ctypes
import sys

import llvmlite.binding as binding

# Where an Arm system reports each feature: Linux by a bit of an entry in the auxiliary vector
# (AT_HWCAP, AT_HWCAP2), and macOS by a named setting.
ARM_FEATURES = {
    "dotprod": (16, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (26, 13, "hw.optional.arm.FEAT_I8MM"),
}


def architecture(triple: str) -> str:
    first = triple.split("-")[0]
    return "aarch64" if first == "arm64" else first


def host_triple() -> str:
    return str(binding.get_process_triple())


def host_features() -> set[str]:
    match architecture(host_triple()):
        case "x86_64":  # LLVM also checks that the system saves the wide registers
            return {name for name, present in binding.get_host_cpu_features().items() if present}
        case "aarch64":
            return {"neon", *(name for name, place in ARM_FEATURES.items() if _arm_has(*place))}
    return set()


def _arm_has(entry: int, bit: int, setting: str) -> bool:
    system: str = sys.platform
    if system == "linux":
        read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return bool(read(entry) >> bit & 1)
    if system == "darwin":
        value, size = ctypes.c_int32(), ctypes.c_size_t(4)
        failed = ctypes.CDLL(None).sysctlbyname(
            setting.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return not failed and bool(value.value)
    return False
