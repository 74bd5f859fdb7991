"""Before any training or extraction: check that two runs' samples can be paired."""

from pathlib import Path

from layerscope.data.sample_files import load_samples
from layerscope.pipeline.stages.sides import Sides
from layerscope.storage.files import write_json


def check_pairing(output: Path, sides: Sides, descriptions: list[Path]) -> None:
    first, second = (load_samples(file.parent / "cache/probe.json") for file in descriptions)
    write_json(output, {"pairing": sides.matched(first.identity, second.identity).note})
