"""The generations of NVIDIA GPU that get code of their own."""

import re
from dataclasses import dataclass

from quaver.errors import QuaverError

# Compute capability -> the oldest PTX version that has all we use there. A later GPU takes the
# PTX of the generation before it, which its driver translates.
_PTX_VERSIONS = {61: 63, 75: 65, 80: 70, 90: 78}


@dataclass(frozen=True)
class Architecture:
    capability: int  # 75 for sm_75
    tensor_cores: bool  # whether integer products use `mma` unless a tile says otherwise

    @staticmethod
    def of(capability: int) -> "Architecture":
        known = [generation for generation in _PTX_VERSIONS if generation <= capability]
        if not known:
            raise QuaverError(
                f"sm_{capability} has no int8 dot product; Quaver needs sm_61 or later"
            )
        return Architecture(max(known), max(known) >= 75)

    @staticmethod
    def named(name: str) -> "Architecture":
        if not (found := re.fullmatch(r"sm_([0-9]{2,3})", name)):
            raise QuaverError(f"{name!r} is not a GPU architecture such as sm_75, sm_80 or sm_90")
        return Architecture.of(int(found[1]))

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def features(self) -> str:
        return f"+ptx{_PTX_VERSIONS[self.capability]}"

    @property
    def has_mma(self) -> bool:
        return self.capability >= 75

    @property
    def has_async_copies(self) -> bool:
        return self.capability >= 80
