"""The HDF5 file of one checkpoint. docs/outputs.md describes its layout."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from layerscope import __version__
from layerscope.errors import InputError
from layerscope.identity import Identity
from layerscope.layers import EACH_TOKEN, LazyLayers
from layerscope.storage.files import atomic

FORMAT_VERSION = 1
type Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Activations:
    pooled: Mapping[str, Arrays]
    """N x D, by pooling and layer."""
    identity: Identity
    labels: Sequence[str] | None = None
    """What metrics use. A run's `labels` setting makes them differ from the identity's."""
    moments: Mapping[str, Arrays] = field(default_factory=dict)
    controls: Mapping[str, Activations] = field(default_factory=dict)
    cyclic: bool = False
    """For concepts: whether their order closes into a ring."""
    widths: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """Of the layers that are on disk, known without reading them."""
    token_rows: np.ndarray | None = None
    """For the pooling `none`: the sample, position and token id of each of its rows."""

    def rows_of(self, pooling: str) -> tuple[Identity, Sequence[str] | None]:
        """The identity and the labels of a pooling's rows. A token has its sample's label."""
        if pooling != EACH_TOKEN or self.token_rows is None:
            return self.identity, self.labels
        samples, positions, _ = self.token_rows.T.tolist()
        labels = self.labels and [self.labels[i] for i in samples]
        return self.identity.of_tokens(samples, positions), labels

    def shapes(self, pooling: str) -> dict[str, tuple[int, int]]:
        layers = self.pooled[pooling]
        widths = self.widths.get(pooling) or {name: x.shape[1] for name, x in layers.items()}
        tokens = self.token_rows if pooling == EACH_TOKEN else None
        count = self.identity.count if tokens is None else len(tokens)
        return {name: (count, width) for name, width in widths.items()}

    def take(self, rows: list[int] | None) -> Activations:
        """These of its samples, in this order."""
        if rows is None:
            return self

        chosen: dict[str, Any] = dict.fromkeys(self.pooled, rows)
        tokens = self.token_rows
        if tokens is not None:
            places = np.full(self.identity.count, -1)
            places[rows] = range(len(rows))
            tokens = np.column_stack([places[tokens[:, 0]], tokens[:, 1:]])
            chosen[EACH_TOKEN] = np.argsort(tokens[:, 0], stable=True)[np.sum(tokens[:, 0] < 0) :]
            tokens = tokens[chosen[EACH_TOKEN]]

        def taken(pooling: str) -> Arrays:
            layers = self.pooled[pooling]
            return LazyLayers(list(layers), lambda name: layers[name][chosen[pooling]])

        return replace(
            self,
            pooled={pooling: taken(pooling) for pooling in self.pooled},
            identity=self.identity.take(rows),
            labels=self.labels and [self.labels[i] for i in rows],
            token_rows=tokens,
        )


@cache
def versions() -> dict[str, str]:
    found = {"layerscope": __version__}
    for name in ("numpy", "scipy", "h5py", "torch", "timm", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def write_activations(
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
    identity = activations.identity
    group["sample_id"] = texts(identity.names)
    group.attrs["has_sample_ids"] = identity.ids is not None
    if activations.labels is not None:
        group["label"] = texts(activations.labels)
    if identity.labels is not None and identity.labels != activations.labels:
        group["source_label"] = texts(identity.labels)
    for name, numbers in (("sample_hash", identity.hashes), ("source_row", identity.source_rows)):
        if numbers is not None:
            _add_array(group, name, np.array(numbers, np.int64))
    if activations.token_rows is not None:
        _add_array(group, "token_rows", activations.token_rows)
    if identity.source_size:
        group.attrs["source_size"] = identity.source_size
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
class ActivationFile:
    """Reads the activations in an open HDF5 file.

    A control experiment is stored as a group with the same layout, so this reads that too.
    """

    group: h5py.Group
    path: Path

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
    def identity(self) -> Identity:
        ids, facts = self._column("sample_id") or [], self.group.attrs
        # Files of release 0.1.0 do not say whether their ids are only the rows' numbers.
        named = facts.get("has_sample_ids", ids != Identity(len(ids)).names)
        return Identity(
            len(ids),
            ids if named else None,
            self._column("sample_hash"),
            self._column("source_label") or self.labels,
            self._column("source_row"),
            int(facts["source_size"]) if "source_size" in facts else None,
        )

    @cached_property
    def labels(self) -> list[str] | None:
        return self._column("label")

    def _column(self, name: str) -> list[Any] | None:
        if name not in self.group:
            return None
        stored = self.group[name]
        values = stored.asstr()[:] if stored.dtype == object else self._read(self.group, name)
        return list(values.tolist())

    @property
    def moments(self) -> Mapping[str, Arrays]:
        def arrays(layer: str) -> Arrays:
            group, names = self.group["tokens"][layer], []
            group.visititems(
                lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None
            )
            return LazyLayers(names, lambda name: self._read(group, name))

        return LazyLayers(list(self.group.get("tokens", ())), arrays)

    @cached_property
    def activations(self) -> Activations:
        """The file's activations. Each layer is read only when it is asked for."""
        groups = {pooling: self.group[pooling] for pooling in self.poolings}
        controls = self.group.get("controls", {})
        return Activations(
            {p: LazyLayers(list(group), partial(self._read, group)) for p, group in groups.items()},
            self.identity,
            self.labels,
            self.moments,
            {
                name: ActivationFile(group, self.path).activations
                for name, group in controls.items()
            },
            self.provenance.get("cyclic", False),
            {p: {name: x.shape[1] for name, x in group.items()} for p, group in groups.items()},
            self._read(self.group, "token_rows") if "token_rows" in self.group else None,
        )

    def _read(self, group: h5py.Group, name: str) -> np.ndarray:
        try:
            return np.asarray(group[name])
        except (OSError, KeyError) as error:
            raise _damaged(self.path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}). Delete it and run again to remake it.")


@contextmanager
def open_activations(path: Path) -> Iterator[ActivationFile]:
    try:
        file = h5py.File(path, "r", locking=False)
        version = file.attrs["format_version"]
    except (OSError, KeyError) as error:
        raise _damaged(path, error) from None
    with file:
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade Layerscope to read it.")
        yield ActivationFile(file, path)


def require_same_layers(first: ActivationFile, second: ActivationFile) -> None:
    a, b = ({f"{p}/{name}" for p in s.poolings for name in s.group[p]} for s in (first, second))
    if a != b:
        raise InputError(
            f"only one of {first.path} and {second.path} holds `{min(a ^ b)}`. Name what all "
            "files share under `layers` and `pooling`."
        )
