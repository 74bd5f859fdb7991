"""What a run is, in one line and in a paragraph that can go into a paper."""

from dataclasses import dataclass
from typing import Any

import yaml

from layerscope import __version__
from layerscope.wording import counted, listed

POOLINGS = {
    "cls": "the class token",
    "mean": "the mean over tokens",
    "last": "the last token",
    "span": "the marked tokens",
    "none": "each token as a sample",
    "given": "the vectors as given",
}
IN_PAPERS = {
    "cka": "linear CKA (Kornblith et al., 2019)",
    "svcca": "SVCCA (Raghu et al., 2017)",
    "twonn": "the TwoNN dimension (Facco et al., 2017)",
    "spectrum": "summaries of the covariance spectrum",
    "probe": "a cross-validated ridge probe",
    "pca": "PCA",
    "tsne": "t-SNE",
}


@dataclass(frozen=True)
class Method:
    stated: dict[str, Any]
    """The run's settings with their defaults."""
    model: str
    data: str
    series: str
    samples: int
    layers: list[str]
    poolings: list[str]
    provenance: dict[str, Any]
    """Of its last checkpoint."""
    commits: dict[str, str]

    @property
    def settings(self) -> str:
        """Those in effect, which differ from the config where the data or the model decides."""
        found = {"samples": self.samples, "pooling": self.poolings, "commits": self.commits}
        found |= {name: self.provenance.get(name) for name in ("weights_sha256", "mean", "std")}
        settings = self.stated | {name: value for name, value in found.items() if value}
        return yaml.safe_dump(
            settings, default_flow_style=None, allow_unicode=True, sort_keys=False
        )

    @property
    def versions(self) -> str:
        return ", ".join(" ".join(each) for each in self.provenance["versions"].items())

    @property
    def paragraph(self) -> str:
        commit, weights = (self.provenance.get(name) for name in ("commit", "weights_sha256"))
        identity = [f"revision {commit[:12]}"] if commit else []
        identity += [f"SHA-256 of the last weights {weights[:12]}"] if weights else []
        model = f"{self.model} ({'; '.join(identity)})" if identity else self.model
        poolings = [POOLINGS.get(name, name.replace("_", " ")) for name in self.poolings]
        metrics = [name for name in self.stated["metrics"] if name != "training"]
        return (
            f"We measured {model} at {self.series}, with Layerscope {__version__}.{self._training} "
            f"We took activations from {counted(len(self.layers), 'layer')} for a fixed set of "
            f"{self.samples:,} samples from {self.data}, using {listed(poolings, 99)}. We computed "
            f"{_named(metrics)}.{self._intervals}"
        )

    @property
    def _training(self) -> str:
        if not (train := self.stated.get("train")):
            return ""
        verb = "fine-tuned" if self.stated["model"].get("pretrained") else "trained from scratch"
        return (
            f" It was {verb} for {counted(train['epochs'], 'epoch')} with "
            f"{counted(len(train['seeds']), 'seed')}, by AdamW (batch size {train['batch_size']}, "
            f"weight decay {train['weight_decay']:g}) with a cosine schedule from {train['lr']:g} "
            f"to {train['min_lr']:g}, label smoothing of {train['label_smoothing']:g}, a drop-path "
            f"rate of {train['drop_path']:g}, and random crops{' and flips' * train['flip']}."
        )

    @property
    def _intervals(self) -> str:
        if not self.stated.get("intervals", True):
            return ""
        return (
            " Intervals are 95% intervals over the choice of samples, from the jackknife or, for "
            "accuracies, Wilson's method. Differences on the same samples have paired intervals."
        )


def of_comparison(compared: str, metrics: list[str]) -> str:
    return (
        f"We compared every layer of {compared} on the same samples, at the last checkpoint, with "
        f"Layerscope {__version__}, by {_named(metrics)}. To say which layer changed most we used "
        "debiased linear CKA (Kornblith et al., 2019), whose chance level is 0, with jackknife "
        "intervals over samples that were widened by Bonferroni's rule for the number of layers."
    )


def _named(metrics: list[str]) -> str:
    return listed([IN_PAPERS.get(name, f"the metric {name}") for name in metrics], 99)
