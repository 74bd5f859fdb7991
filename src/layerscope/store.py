"""The HDF5 file of one checkpoint. docs/outputs.md describes its layout."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from layerscope import __version__
from layerscope.errors import InputError
from layerscope.files import atomic
from layerscope.measuring import Lazy, View

FORMAT_VERSION = 1
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Activations:
    pooled: Mapping[str, Arrays]
    """N x D, by pooling and layer."""
    ids: Sequence[str]
    labels: Sequence[str] | None = None
    moments: Mapping[str, Arrays] = field(default_factory=dict)
    controls: Mapping[str, "Activations"] = field(default_factory=dict)


@cache
def versions() -> dict[str, str]:
    found = {"layerscope": __version__}
    for name in ("numpy", "scipy", "h5py", "torch", "timm", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def write_snapshot(
    path: Path, activations: Activations, fingerprint: str, provenance: dict[str, Any]
) -> None:
    # Through a Python file, HDF5 takes no lock, and a full disk is an ordinary OSError.
    with atomic(path) as scratch, scratch.open("w+b") as raw, h5py.File(raw, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["fingerprint"] = fingerprint
        file.attrs["provenance"] = json.dumps(provenance | {"versions": versions()})
        _write(file, activations)


def _write(group: h5py.Group, activations: Activations) -> None:
    def texts(values: Sequence[str]) -> np.ndarray:
        return np.array(
            [text.replace("\0", "").encode(errors="replace") for text in values],
            h5py.string_dtype(),
        )

    group.attrs["poolings"] = list(activations.pooled)
    group["sample_id"] = texts(activations.ids)
    if activations.labels is not None:
        group["label"] = texts(activations.labels)
    for pooling, layers in activations.pooled.items():
        pooled = group.create_group(pooling, track_order=True)
        for name, values in layers.items():
            _add_array(pooled, name, values)
    if activations.moments:
        tokens = group.create_group("tokens", track_order=True)
        for layer, arrays in activations.moments.items():
            for name, values in arrays.items():
                _add_array(tokens, f"{layer}/{name}", values)
    if activations.controls:
        controls = group.create_group("controls", track_order=True)
        for name, control in activations.controls.items():
            _write(controls.create_group(name), control)


def _add_array(group: h5py.Group, name: str, values: np.ndarray) -> None:
    """With a checksum, which turns silent damage into an error, and which needs chunks."""
    rows = min(len(values), max(1, 2**18 // values[0].size))
    group.create_dataset(name, data=values, chunks=(rows, *values.shape[1:]), fletcher32=True)


@dataclass(frozen=True)
class Snapshot:
    """An open file, or the part of it that holds a control."""

    group: h5py.Group
    path: Path

    @property
    def fingerprint(self) -> str:
        return str(self.group.file.attrs["fingerprint"])

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(json.loads(self.group.file.attrs["provenance"]))

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The columns that place this file's rows in a table."""
        return {name: self.provenance[name] for name in ("seed", "checkpoint", "unit")}

    @property
    def poolings(self) -> list[str]:
        return list(self.group.attrs["poolings"])

    @cached_property
    def ids(self) -> list[str]:
        return list(self.group["sample_id"].asstr()[:])

    @property
    def labels(self) -> list[str] | None:
        return list(self.group["label"].asstr()[:]) if "label" in self.group else None

    @property
    def moments(self) -> Mapping[str, Arrays]:
        def arrays(layer: str) -> Arrays:
            group, names = self.group["tokens"][layer], []
            group.visititems(
                lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None
            )
            return Lazy(names, lambda name: self._read(group, name))

        return Lazy(list(self.group.get("tokens", ())), arrays)

    def view(
        self, pooling: str, place: Callable[[np.ndarray], Any] = np.asarray, **options: Any
    ) -> View:
        layers = self.group[pooling]
        controls = {
            name: Snapshot(group, self.path).view(pooling, place, **options)
            for name, group in self.group.get("controls", {}).items()
        }
        return View(
            Lazy(list(layers), lambda name: place(self._read(layers, name))),
            self.ids,
            self.labels,
            shapes={name: dataset.shape for name, dataset in layers.items()},
            cyclic=self.provenance.get("cyclic", False),
            controls=controls,
            **options,
        )

    def _read(self, group: h5py.Group, name: str) -> np.ndarray:
        try:
            return np.asarray(group[name])
        except (OSError, KeyError) as error:
            raise _damaged(self.path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}). Delete it and run again to remake it.")


@contextmanager
def open_snapshot(path: Path) -> Iterator[Snapshot]:
    try:
        file = h5py.File(path, "r", locking=False)
        version = file.attrs["format_version"]
    except (OSError, KeyError) as error:
        raise _damaged(path, error) from None
    with file:
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade Layerscope to read it.")
        yield Snapshot(file, path)


def require_same_samples(first: Snapshot, second: Snapshot) -> None:
    a, b = first.ids, second.ids
    if a != b:
        how = f"count ({len(a)} and {len(b)})" if len(a) != len(b) else "identity or order"
        raise InputError(
            f"the samples of {first.path} and {second.path} differ in {how}. They need the same "
            "data, `samples` and `probe_seed`."
        )
    if a == [str(i) for i in range(len(a))] and _grouped_differently(first.labels, second.labels):
        raise InputError(
            f"the labels of {first.path} and {second.path} differ, so their samples seem to differ "
            "in order. Save them in one order, from a loader that does not shuffle."
        )


def _grouped_differently(a: list[str] | None, b: list[str] | None) -> bool:
    """Whatever the labels are called."""
    return bool(a and b and not len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True))))


def require_same_layers(first: Snapshot, second: Snapshot) -> None:
    a, b = ({f"{p}/{name}" for p in s.poolings for name in s.group[p]} for s in (first, second))
    if a != b:
        raise InputError(
            f"only one of {first.path} and {second.path} holds `{min(a ^ b)}`. Name what all "
            "files share under `layers` and `pooling`."
        )


def is_current(path: Path, fingerprint: str) -> bool:
    """Whether the file was made from the same inputs, and still reads back whole."""
    try:
        with open_snapshot(path) as snapshot:
            parts = [snapshot.view(pooling).layers for pooling in snapshot.poolings]
            arrays = (
                values for part in (*parts, *snapshot.moments.values()) for values in part.values()
            )
            return snapshot.fingerprint == fingerprint and all(map(len, arrays))
    except (InputError, OSError, KeyError, RuntimeError):
        return False
