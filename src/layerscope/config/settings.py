"""Each metric's settings. They stand under its name in a run, and reach it as keyword arguments."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from layerscope.config.base import Section, Several

Checkpoints = Literal["all", "last"] | Several[NonNegativeInt]


class Settings(Section):
    checkpoints: Checkpoints = "all"
    """Which checkpoints to measure: `all`, `last`, or their numbers."""


class AtLast(Settings):
    checkpoints: Checkpoints = "last"
    """Which checkpoints to measure: `all`, `last`, or their numbers."""


class Subspace(Settings):
    variance: float = Field(0.99, gt=0, le=1)
    """Keep the leading directions that hold this share of the variance."""
    max_components: PositiveInt | None = 50
    """Keep at most this many; `null` for no limit."""


class TwoNN(Settings):
    standardize: bool = False
    """Z-score the features first, as the paper's code does."""


class DimensionScale(AtLast, TwoNN):
    pass


class TokenCovariance(Settings):
    center: Literal["features", "tokens"] = "features"
    """Subtract each token's own mean, or the mean token."""


class Kernel(Settings):
    max_samples: int = Field(2000, ge=4, le=10_000)
    """Use a seeded choice of this many samples, since every pair of them is held in memory."""


class RbfCka(Kernel):
    bandwidth: float = Field(1.0, gt=0)
    """The kernel's sigma, in median distances between samples."""


class Neighbours(Settings):
    neighbours: int = Field(10, ge=2, le=200)
    """Nearest neighbours per sample."""


class Gride(Settings):
    order: int = Field(4, ge=1, le=100)
    """n, for the ratio of distances to neighbours 2n and n."""


class Permuted(Settings):
    permutations: int = Field(20, ge=1, le=10_000)
    """Shuffles of the labels behind the chance level."""


class Projection(Settings):
    layers: Several[str] | None = None
    """Which layers to project (the first, middle and last block)."""
    max_samples: int = Field(300, ge=3, le=10_000)
    """Project a seeded choice of this many samples, the same at every checkpoint."""


class Tsne(AtLast, Projection):
    perplexity: float = Field(30, gt=0)
    """At most a third of the samples is used."""
    seed: NonNegativeInt = 0
    """Of the embedding."""


class Behaviour(Settings):
    shots: Several[NonNegativeInt] | None = None
    """Numbers of examples per label to try (0, 1, 2, 4, ... up to all)."""


class Semantic(Neighbours):
    penalty: float = Field(0.1, gt=0)
    """The probe's ridge penalty, as in `probe`."""


class Probe(Permuted):
    penalty: float = Field(0.1, gt=0)
    """The ridge penalty per sample, on z-scored features."""


class Observed(Settings):
    samples: PositiveInt = 64
    """How many samples of the probe set pass through the model."""


class Attention(Observed):
    examples: int = Field(6, ge=1, le=32)
    """Samples over which rollout is drawn."""


class Redundancy(AtLast):
    samples: PositiveInt = 256
    """How many samples of the probe set the loss is taken on."""


class Optimization(AtLast):
    samples: int = Field(64, ge=4)
    """How many samples of the probe set the loss is taken on."""
    batches: int = Field(4, ge=2)
    """Parts into which they are split, to compare gradients."""
    eigenvalues: int = Field(3, ge=1, le=50)
    """How many of the Hessian's largest eigenvalues to find."""
    probes: int = Field(2, ge=2, le=1000)
    """Random vectors behind the Hessian's trace and spectral density."""
    steps: int = Field(12, ge=2, le=200)
    """Lanczos steps per random vector."""
    grid: int = Field(7, ge=3, le=51)
    """Points along the path between checkpoints, and along each side of the slice."""
