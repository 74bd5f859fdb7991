"""Before any long work: draw the samples, check the run on its model, and estimate its size."""

from pathlib import Path

from layerscope.data.sample_files import load_samples, sample_files
from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.layers import EACH_TOKEN, select
from layerscope.models.commits import MAIN, Commits, resolve
from layerscope.models.moments import MAX_POSITIONS
from layerscope.models.network import Network
from layerscope.models.pooling import choose_poolings, require_tokens_to_average
from layerscope.models.reading import Reading
from layerscope.models.watching_attention import require_attention
from layerscope.pipeline.stages.sample_set import SampleSet, write_sample_set
from layerscope.storage.checkpoints import read_record
from layerscope.storage.disk import readable, require_space, used
from layerscope.storage.files import write_json
from layerscope.storage.receipts import Kept, is_current, key_of, write_receipt
from layerscope.storage.series import Checkpoint

LABELS = {
    "python": "Give each batch as (inputs, labels), with one label for each sample",
    "text": "Name their column under `data.label_column`",
    "image": "Sort the images into a folder for each class",
}
USUAL_CROP = 0.875
"""Training images are stored whole, and so are larger than the model's input."""


def prepare(
    description: Path,
    sample_set: SampleSet,
    pooling: list[str] | None,
    layers: list[str] | None,
    token_moments: bool,
    token_samples: int,
    series: list[Checkpoint],
    fine_tuning: Path | None,
    checks: dict[str, list[str]],
    files: int,
    projected: list[str],
    model_files: list[Path],
    code: str,
) -> Kept:
    """`fine_tuning` is the folder of checkpoints, if training starts from pretrained weights.
    `series` has the checkpoints, if they are hub revisions or a list of models.
    """
    commits = _commits(sample_set, series, fine_tuning)
    sample_set = sample_set.pinned(commits)
    folder, module = description.parent, sample_set.module()
    path, key = folder / "cache/probe.json", key_of((repr(sample_set), code), model_files)
    if not is_current(path, key):
        write_receipt(path, key, write_sample_set(sample_set, module, path))
    samples = load_samples(path)
    reading = Reading.of(module, samples, layers)
    network = reading.network
    select(projected, [layer.name for layer in network.layers])
    poolings = choose_poolings(network, bool(samples.marks), pooling)
    for notice in network.notices:
        print(f"{folder.name}: {notice}")
    for batch in reading.batches(samples) if network.text else ():
        require_tokens_to_average(network, poolings, batch)
    if others := [commits.checkpoint(each) for each in series[1:] if not each.revision]:
        from layerscope.models.hf_models import require_same_inputs

        if not sample_set.data.python:
            require_same_inputs(sample_set.model, others, network.text)
    if sample_set.data.task and not network.causal:
        raise InputError(
            f"a task needs a causal language model, and {sample_set.model.name} is not one."
        )
    labelled = len(set(samples.labels or ())) > 1
    for metric, needs in checks.items():
        if not labelled and ("labels" in needs or ("loss" in needs and not network.causal)):
            how = LABELS[
                "python" if sample_set.data.python else "text" if network.text else "image"
            ]
            raise InputError(
                f"the metric `{metric}` does not apply: it needs two or more labels. {how}."
            )
        if "attention" in needs:
            require_attention(reading, samples, metric)

    count = len(samples) + sum(map(len, samples.controls.values()))
    tokens = sum(map(len, samples.tokens)) or token_samples
    rows = sum(min(tokens, token_samples) if name == EACH_TOKEN else count for name in poolings)
    each = _file_bytes(network, samples, rows, token_moments)
    size = files * each
    if sample_set.first is None:  # trained here
        weights = sum(tensor.nbytes for tensor in module.state_dict().values())
        decoded = samples.facts["total"] * _image_bytes(samples) / USUAL_CROP**2
        size += (files + 4) * weights + decoded  # the optimiser's state is twice the weights, twice
    print(
        f"{folder.name}: {files} checkpoint(s) x {len(samples)} samples x {len(network.layers)} "
        f"layers will take about {readable(size)}."
    )
    require_space(description, size - used(folder), f"The run {folder.name}")
    facts = {
        "poolings": poolings,
        "samples": len(samples),
        "file_bytes": each,
        "layers": {layer.name: layer.path for layer in network.layers},
        "found": network.describe(),
        "commits": commits.by_revision,
    }
    write_json(description, facts)
    return Kept(sample_files(path, samples), commits.cache_files)


def _commits(sample_set: SampleSet, series: list[Checkpoint], fine_tuning: Path | None) -> Commits:
    for begun in sorted(fine_tuning.glob("seed_*/epoch_000.safetensors")) if fine_tuning else ():
        # Every seed starts from the weights that the first one did.
        commit = read_record(begun)["model"].get("revision")
        return Commits({sample_set.model.revision or MAIN: commit} if commit else {})
    loads_weights = bool(fine_tuning or (sample_set.first and not sample_set.first.path))
    return resolve(sample_set.model, series, loads_weights)


def _image_bytes(samples: Samples) -> int:
    return 0 if samples.pixels is None else int(samples.pixels[0].nbytes)


def _file_bytes(network: Network, samples: Samples, rows: int, moments: bool) -> int:
    numbers = sum(rows * layer.width for layer in network.layers)
    by_position = not network.text and samples.have_one_shape
    for layer in network.layers if moments and not samples.marks else ():
        positions = layer.tokens if by_position and layer.tokens <= MAX_POSITIONS else 0
        numbers += layer.width**2 + 2 * positions**2
    return 4 * numbers
