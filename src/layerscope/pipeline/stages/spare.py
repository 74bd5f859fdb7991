"""Prepare samples that are not measured, so that a new head can be fitted on them."""

from pathlib import Path

from layerscope.data.sample_files import load_samples, sample_files, save_samples
from layerscope.data.samples import Samples
from layerscope.data.sources import open_corpus
from layerscope.models.commits import read_commits
from layerscope.models.heads import SPARE_SAMPLES
from layerscope.pipeline.stages.sample_set import SampleSet, prepared, with_saved_inputs
from layerscope.storage.receipts import Kept


def spare(path: Path, sample_set: SampleSet) -> Kept:
    sample_set = sample_set.pinned(read_commits(path.parents[1]))
    samples = Samples([], None)
    if sample_set.data.python:
        measured = set(load_samples(path.with_name("probe.json")).hashes)
        more = sample_set.own_samples(sample_set.module(), sample_set.samples + SPARE_SAMPLES)
        rows = [row for row, value in enumerate(more.hashes) if value not in measured]
        samples = with_saved_inputs(more[rows[:SPARE_SAMPLES]], path)
    else:
        corpus = open_corpus(sample_set.data)
        items = [item for item in sample_set.draw(corpus)[1] if item.label is not None]
        if items:
            samples = prepared(sample_set, sample_set.module(), corpus, items[:SPARE_SAMPLES], path)
    save_samples(path, samples)
    return Kept(sample_files(path, samples))
