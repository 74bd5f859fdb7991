"""Layerscope beside its peers. `python -m benchmarks` prints the tables in docs/speed.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for sample data and references
