import sys
from pathlib import Path

# This folder's helpers cannot be imported as `cuda.…`, which is cuda-bindings' name.
sys.path.insert(0, str(Path(__file__).parent))
