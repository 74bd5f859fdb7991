"""Activations that were computed elsewhere: .npz, .safetensors or HDF5, one array per layer."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import h5py
import numpy as np
from safetensors import SafetensorError

from layerscope.errors import InputError
from layerscope.layers import depth_key

LABELS = ("label", "labels")
IDS = ("sample_id", "sample_ids")


def read_arrays(path: Path) -> dict[str, Any]:
    """A file's arrays by name: in the file's order if it keeps one, and else in order of depth."""
    try:
        if path.suffix == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file  # NumPy has no bfloat16

            arrays: dict[str, Any] = load_file(path)
        else:
            arrays = _datasets(path)
    except (OSError, ValueError, EOFError, BadZipFile, SafetensorError) as error:
        raise InputError(f"{path} cannot be read as .npz, .safetensors or HDF5: {error}") from None
    return dict(sorted(arrays.items(), key=lambda item: depth_key(item[0])))


def _datasets(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def is_layerscope_file(path: Path) -> bool:
    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        return {"format_version", "provenance", "poolings"} <= file.attrs.keys()
    return False  # `read_arrays` says what is wrong with a file that does not open


def as_texts(values: Any) -> list[str]:
    items = values.tolist() if hasattr(values, "tolist") else values
    return [item.decode() if isinstance(item, bytes) else str(item) for item in items]


def take_texts(arrays: dict[str, Any], names: tuple[str, ...]) -> list[str] | None:
    found = [arrays.pop(name) for name in names if name in arrays]
    return as_texts(found[0].reshape(-1)) if found else None
