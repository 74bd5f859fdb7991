"""Samples on disk: a JSON file, and beside it their arrays, which are mapped and not read.

Images of one shape are a .npy file. Any other arrays follow one another in a .bin file, and the
JSON file lists their types and shapes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from layerscope.data.samples import Arrays, Samples
from layerscope.errors import InputError
from layerscope.settings.resources import threads
from layerscope.storage.files import atomic, read_json, write_json


def save_samples(path: Path, samples: Samples) -> None:
    """Write all but the arrays, which `save_pixels` or `save_inputs` has put beside this path."""
    listed = list(map(_listed, samples.inputs))
    write_json(path, asdict(replace(samples, pixels=None, inputs=[])) | {"inputs": listed})


def _listed(arrays: Arrays) -> list[Any]:
    return [(name, x.dtype.str, x.shape) for name, x in arrays.items()]


def sample_files(path: Path, samples: Samples) -> list[Path]:
    if samples.tokens or not samples.ids:
        return [path]
    return [path, path.with_suffix(".bin" if samples.inputs else ".npy")]


def load_samples(path: Path) -> Samples:
    stored = read_json(path)
    stored["controls"] = {name: Samples(**control) for name, control in stored["controls"].items()}
    if stored["inputs"]:
        stored["inputs"] = _mapped(path, stored["inputs"])
    elif not stored["tokens"] and stored["ids"]:
        stored["pixels"] = np.load(path.with_suffix(".npy"), mmap_mode="r")
    return Samples(**stored)


def save_inputs(path: Path, inputs: Iterable[Arrays]) -> list[Arrays]:
    """Write each sample's arrays as they come, and return them mapped from the file."""
    listed = []
    with atomic(path.with_suffix(".bin")) as scratch, scratch.open("wb") as file:
        for arrays in inputs:
            listed.append(_listed(arrays))
            file.writelines(x.tobytes() for x in arrays.values())
    path.with_suffix(".npy").unlink(missing_ok=True)  # figures would show its images
    return _mapped(path, listed)


def _mapped(path: Path, listed: Sequence[Sequence[Any]]) -> list[Arrays]:
    content, start, inputs = np.memmap(path.with_suffix(".bin"), mode="r"), 0, []
    for entries in listed:
        arrays = {}
        for name, kind, shape in entries:
            arrays[name] = np.frombuffer(content, kind, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
        inputs.append(arrays)
    return inputs


def decoded(items: Sequence[Any], decode: Callable[[Any], Any]) -> Iterator[Any]:
    """Decode on the job's threads and yield in order, with memory for a few images only."""
    bar = tqdm(total=len(items), desc="decoding images", unit="image", delay=3, mininterval=1)
    with ThreadPoolExecutor(threads()) as pool, bar:
        for result in pool.map(decode, items, buffersize=256):
            yield result
            bar.update()


def save_pixels(path: Path, items: Sequence[Any], decode: Callable[[Any], np.ndarray]) -> None:
    shape = decode(items[0]).shape
    header: dict[str, Any] = {"descr": "|u1", "fortran_order": False, "shape": (len(items), *shape)}
    with atomic(path.with_suffix(".npy")) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for item, pixels in zip(items, decoded(items, decode), strict=True):
            if pixels.shape != shape:
                raise InputError(f"{item.id} and {items[0].id} have different shapes once resized.")
            file.write(pixels.tobytes())
