"""Check the user's own activations, and copy them into the layout that extraction writes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope.data import arrays
from layerscope.data.labels import read_labels
from layerscope.errors import InputError, unknown
from layerscope.identity import Identity
from layerscope.layers import EACH_TOKEN, select
from layerscope.numerics.arrays import as_matrix
from layerscope.pipeline.stages.keys import checkpoint_key
from layerscope.settings.base import MAX_SAMPLES
from layerscope.storage.activations import Activations, open_activations, write_activations
from layerscope.storage.disk import readable, require_space
from layerscope.storage.files import write_json
from layerscope.storage.receipts import Kept, is_current, key_of, write_receipt
from layerscope.storage.series import Checkpoint


def ingest(
    manifest: Path,
    checkpoints: list[Checkpoint],
    pooling: list[str] | None,
    layers: list[str] | None,
    labels: Path | None,
    code: str,
) -> Kept:
    files = {manifest.with_name(f"{each.name}.h5"): each for each in checkpoints}
    # The suffix chooses the reader of the labels.
    settings = key_of((pooling, layers, code, labels and labels.suffix), [labels] if labels else [])
    wanted = {path: key_of((settings, checkpoint_key(each))) for path, each in files.items()}
    stale = [path for path in files if not is_current(path, wanted[path])]
    size = sum(Path(str(files[path].path)).stat().st_size for path in stale)
    print(
        f"Reading {len(stale)} of {len(files)} file(s) into {manifest.parent}: about "
        f"{readable(size)}."
    )
    require_space(manifest, size, "A copy of the activations")
    given = read_labels(labels) if labels else None
    for path in stale:
        source = Path(str(files[path].path))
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
        found = _checked(found, layers, source)
        if given:
            found = replace(found, labels=given.of(found.identity, source))
        write_activations(path, found, wanted[path], provenance)
        write_receipt(path, wanted[path])
    write_json(manifest, {"files": [path.name for path in files], "notes": []})
    return Kept(list(files))


def _ours(source: Path, poolings: list[str] | None) -> Activations:
    with open_activations(source) as stored:
        for name in set(poolings or ()) - set(stored.poolings):
            raise InputError(f"{source}: {unknown('pooling', name, stored.poolings)}")
        whole = stored.activations
        pooled = {name: dict(whole.pooled[name]) for name in poolings or whole.pooled}
        tokens = whole.token_rows if EACH_TOKEN in pooled else None
        moments = {layer: dict(arrays) for layer, arrays in whole.moments.items()}
        return Activations(pooled, whole.identity, whole.labels, moments, token_rows=tokens)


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
    identity = Identity(0, ids, labels=labels)  # `_checked` counts the rows
    return Activations({poolings[0] if poolings else "given": layers}, identity, labels)


def _checked(found: Activations, layers: list[str] | None, source: Path) -> Activations:
    pooled, own, ids = {}, found.identity, found.identity.ids
    counts = {"the labels": len(found.labels or ()), "the sample ids": len(ids or ()) or own.count}
    for pooling, given in found.pooled.items():
        names = [name for name in given if not layers or name in select(layers, given)]
        pooled[pooling] = {
            name: _narrowed(as_matrix(given[name], f"{source}, layer {name},")) for name in names
        }
        if pooling != EACH_TOKEN or found.token_rows is None:
            counts |= {name: len(values) for name, values in pooled[pooling].items()}
    (first, count), *others = ((name, count) for name, count in counts.items() if count)
    for name, other in others:
        if other != count:
            raise InputError(
                f"{source}: samples differ in count, with {count} in {first} and {other} in {name}."
            )
    if count > MAX_SAMPLES:
        raise InputError(f"{source} has {count:,} samples. The limit is {MAX_SAMPLES:,}.")
    kept = {name for layers in pooled.values() for name in layers}
    moments = {name: values for name, values in found.moments.items() if name in kept}
    return replace(found, pooled=pooled, identity=replace(own, count=count), moments=moments)


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Float32, unless that would round: a large offset could then swallow the signal."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    return narrow if narrow is values or np.array_equal(narrow, values) else values
