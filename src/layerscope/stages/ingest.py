"""Check ready activations and bring them into the layout that extraction writes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope.config.base import MAX_SAMPLES
from layerscope.data import arrays
from layerscope.disk import readable, require_space
from layerscope.errors import InputError, unknown
from layerscope.files import digest, write_manifest
from layerscope.layers import select
from layerscope.numerics.arrays import as_matrix
from layerscope.series import Checkpoint
from layerscope.store import Activations, is_current, open_snapshot, write_snapshot


def ingest(
    checkpoints: list[Checkpoint],
    pooling: list[str] | None,
    layers: list[str] | None,
    labels: str | None,
    key: str,
    manifest: Path,
) -> None:
    files = {manifest.with_name(f"{each.name}.h5"): each for each in checkpoints}
    wanted = {path: digest(key, each.stamp, pooling, layers) for path, each in files.items()}
    stale = [path for path in files if not is_current(path, wanted[path])]
    size = sum(Path(str(files[path].path)).stat().st_size for path in stale)
    print(
        f"Reading {len(stale)} of {len(files)} file(s) into {manifest.parent}: about "
        f"{readable(size)}."
    )
    require_space(manifest, size, "A copy of the activations")
    given = arrays.read_labels(Path(labels).expanduser()) if labels else None
    for path in stale:
        source = Path(str(files[path].path))
        if source.resolve() == path.resolve():
            raise InputError(
                f"{source} is this run's own output. Keep your activations outside it."
            )
        found = (
            _ours(source, pooling)
            if arrays.is_layerscope_file(source)
            else _theirs(source, pooling)
        )
        provenance = {
            "seed": 0,
            "checkpoint": files[path].number,
            "unit": files[path].unit,
            "source": str(source),
        }
        write_snapshot(
            path,
            _checked(replace(found, labels=given or found.labels), layers, source),
            wanted[path],
            provenance,
        )
    write_manifest(manifest, list(files), notes=[])


def _ours(source: Path, poolings: list[str] | None) -> Activations:
    with open_snapshot(source) as snapshot:
        for name in set(poolings or ()) - set(snapshot.poolings):
            raise InputError(f"{source}: {unknown('pooling', name, snapshot.poolings)}")
        pooled = {name: dict(snapshot.view(name).layers) for name in poolings or snapshot.poolings}
        moments = {layer: dict(stored) for layer, stored in snapshot.moments.items()}
        return Activations(pooled, snapshot.ids, snapshot.labels, moments)


def _theirs(source: Path, poolings: list[str] | None) -> Activations:
    found = arrays.read_arrays(source)
    labels = arrays.take_texts(found, arrays.LABELS)
    ids = arrays.take_texts(found, arrays.IDS)
    if not found:
        raise InputError(f"{source} holds no layers.")
    if poolings and len(poolings) > 1:
        raise InputError(
            f"{source} holds one vector per sample and layer, so `pooling` can name only one."
        )
    layers = {name.replace("/", "."): values for name, values in found.items()}
    return Activations({poolings[0] if poolings else "given": layers}, ids or [], labels)


def _checked(found: Activations, layers: list[str] | None, source: Path) -> Activations:
    pooled, counts = {}, {"the labels": len(found.labels or ()), "the sample ids": len(found.ids)}
    for pooling, given in found.pooled.items():
        names = [name for name in given if not layers or name in select(layers, given)]
        pooled[pooling] = {
            name: _narrowed(as_matrix(given[name], f"{source}, layer {name},")) for name in names
        }
        counts |= {name: len(values) for name, values in pooled[pooling].items()}
    (first, count), *others = ((name, count) for name, count in counts.items() if count)
    for name, other in others:
        if other != count:
            raise InputError(
                f"{source}: samples differ in count, with {count} in {first} and {other} in {name}."
            )
    if count > MAX_SAMPLES:
        raise InputError(f"{source} has {count:,} samples. The limit is {MAX_SAMPLES:,}.")
    moments = {name: values for name, values in found.moments.items() if name in counts}
    return Activations(pooled, found.ids or [str(i) for i in range(count)], found.labels, moments)


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Float32, unless that would round: a large offset could then swallow the signal."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    return narrow if narrow is values or np.array_equal(narrow, values) else values
