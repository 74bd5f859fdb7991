"""Prepare samples from outside the probe set, on which a head can be fitted."""

from pathlib import Path

from layerscope.data.samples import Samples, sample_files, save_samples
from layerscope.data.sources import open_corpus
from layerscope.models.commits import read_commits
from layerscope.receipts import Kept
from layerscope.stages.probe import Probe, prepared

SPARE_SAMPLES = 1000


def spare(path: Path, probe: Probe) -> Kept:
    probe = probe.pinned(read_commits(path.parents[1]))
    corpus = open_corpus(probe.data)
    items = [item for item in probe.draw(corpus)[1] if item.label is not None][:SPARE_SAMPLES]
    samples = prepared(probe, probe.module(), corpus, items, path) if items else Samples([], None)
    save_samples(path, samples)
    return Kept(sample_files(path, samples))
