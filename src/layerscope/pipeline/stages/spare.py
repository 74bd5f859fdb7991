"""Prepare samples that are not measured, so that a new head can be fitted on them."""

from pathlib import Path

from layerscope.data.samples import Samples, sample_files, save_samples
from layerscope.data.sources import open_corpus
from layerscope.models.commits import read_commits
from layerscope.models.objective import SPARE_SAMPLES
from layerscope.pipeline.stages.sample_set import SampleSet, prepared
from layerscope.storage.receipts import Kept


def spare(path: Path, sample_set: SampleSet) -> Kept:
    sample_set = sample_set.pinned(read_commits(path.parents[1]))
    corpus = open_corpus(sample_set.data)
    items = [item for item in sample_set.draw(corpus)[1] if item.label is not None][:SPARE_SAMPLES]
    samples = (
        prepared(sample_set, sample_set.module(), corpus, items, path)
        if items
        else Samples([], None)
    )
    save_samples(path, samples)
    return Kept(sample_files(path, samples))
