"""Tables that look like a training's, in which each claim of the findings is true or is not."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm

from layerscope.numerics.error_patterns import SPLITS, as_letters
from layerscope.numerics.intervals import Z95
from layerscope.reporting.findings import transition
from layerscope.reporting.findings.table import CLAIMS
from layerscope.reporting.findings.verdicts import Evidence, judge_claim

EPOCHS, BLOCKS = np.arange(1, 21), np.arange(1, 13)
NAMES = np.array([f"block_{b:02d}" for b in BLOCKS])
TIME, DEPTH = np.meshgrid(
    np.linspace(0, 1, len(EPOCHS)), np.linspace(0, 1, len(BLOCKS)), indexing="ij"
)
RULES = [claim.name for claim in CLAIMS] + ["dip_holds_everywhere"]


def no_shape(rng, length):
    return np.zeros(length)


def random_walk(rng, length):
    """Each step has the size of one standard error."""
    walk = rng.standard_normal(length).cumsum()
    return walk - walk.mean()


def smooth_profile(rng, length):
    """A slope, an arch and a wave, each of some ten standard errors."""
    return rng.normal(0, 10, 3) @ np.cos(np.outer([1, 2, 3], np.linspace(0, np.pi, length)))


@dataclass(frozen=True)
class Null:
    shape: object
    seeds: int


NULLS = {
    "Sampling error alone": Null(no_shape, 1),
    "Random walks": Null(random_walk, 3),
    "Smooth profiles": Null(smooth_profile, 3),
    "Random walks, one seed": Null(random_walk, 1),
    "Smooth profiles, one seed": Null(smooth_profile, 1),
}
OF_SHAPE = [claim.name for claim in CLAIMS if claim.within == (-1, 1)]
OF_SHAPE += ["cka_dips", "svcca_dips", "attention_changes_at_dip"]
"""With one seed, a walk that rises does rise. Only these rules must then say nothing."""


def effect_size(rule):
    """The planted effect, in standard errors of one value, that a rule should find."""
    return 20 if rule in (*OF_SHAPE, "dip_holds_everywhere") else 6


def nulls_of(rule):
    return {
        name: null
        for name, null in NULLS.items()
        if null.seeds > 1 or null.shape is no_shape or rule in OF_SHAPE
    }


class Planter:
    """One seed's tables. Each value errs in part with all others, and in part on its own."""

    def __init__(self, rng, shape, seed):
        self.rng, self.shape, self.seed = rng, shape, seed
        self.shared = rng.standard_normal(1 + SPLITS)

    def table(
        self, statistic, level, error, effect=0, chance=0.0, over_time=False, floor=False, **columns
    ):
        """`error` is a value's standard error, and `effect` is in those units."""
        shape = self.shape(self.rng, len(EPOCHS))[:, None] + self.shape(self.rng, len(BLOCKS))
        shape -= shape[-1].min() * floor
        kept = slice(None) if over_time else slice(-1, None)
        truth = (level + error * (shape + effect))[kept]
        errors = (self.shared + self.rng.standard_normal((truth.size, 1 + SPLITS))) / np.sqrt(2)
        value = truth.ravel() + error * errors[:, 0]
        places = {
            "checkpoint": EPOCHS[kept].repeat(len(BLOCKS)),
            "layer": np.tile(NAMES, len(truth)),
        }
        numbers = {"value": value, "low": value - Z95 * error, "high": value + Z95 * error}
        keys = {"seed": self.seed, "unit": "epoch", "pooling": "cls", "statistic": statistic}
        rest = {"chance": chance, "note": "", "error_pattern": as_letters(errors[:, 1:].T)}
        return pd.DataFrame(keys | places | numbers | rest | columns)

    def adjacent(self, name, effect, over_time=False):
        """Each block with the next. The last is paired with itself."""
        rows = self.table(name, 0.7, 0.002, effect, over_time=over_time)
        following = np.tile([*NAMES[1:], NAMES[-1]], len(rows) // len(NAMES))
        return {name: rows.rename(columns={"layer": "layer_a"}).assign(layer_b=following)}

    def jagged(self, over_time):
        """Independent values of one standard error, through training or over depth."""
        return self.rng.standard_normal((len(EPOCHS), 1) if over_time else len(BLOCKS))


def at_block(number):
    return number == BLOCKS


def tables(rule, p, size):
    """The tables that a rule reads. At a `size` of 0 the truth lies on the rule's threshold."""

    def dimension(effect, **options):
        return {"twonn": p.table("twonn", 20, 0.1, effect, **options)}

    def coupling(name, level, effect, **options):
        return {
            "token_covariance": p.table(name, level, 0.002, effect, pooling="tokens", **options)
        }

    def separable(level, effect, **columns):
        return p.table("pairwise_with_intercept", level, 0.002, effect, 0.6, **columns)

    def rank(effect):
        return {"spectrum": p.table("effective_rank", 200, 0.1, effect, over_time=True)}

    if rule in ("cka_falls", "svcca_falls"):
        return p.adjacent(rule.split("_")[0], -size * TIME, over_time=True)
    if rule in ("cka_dips", "svcca_dips", "dip_holds_everywhere"):
        return p.adjacent("svcca" if "svcca" in rule else "cka", -size * at_block(6))
    if rule == "dip_at_blocks_4_5":
        return p.adjacent("cka", -size * at_block(4))
    if rule == "attention_changes_at_dip":
        entropy = p.table("entropy", 2, 0.01, size * (BLOCKS > 6), pooling="")
        return p.adjacent("cka", -150 * at_block(6)) | {"attention": entropy}
    if rule == "dimension_rises":
        return dimension(size * TIME, over_time=True)
    if rule == "dimension_levels_off":
        return dimension(size * np.minimum(2 * TIME, 1), over_time=True)
    if rule == "dimension_peaks_midway":
        return dimension(size * (np.abs(DEPTH - 0.5) < 0.25))
    if rule == "semantic_expansion":
        probe = p.table("probe", 0.5, 0.002, size * TIME, over_time=True)
        return dimension(size * TIME, over_time=True) | {"semantic": probe}
    if rule == "tokens_stay_coupled":
        return coupling("coupling_residual", 0.25, size, chance=0.2)
    if rule == "tokens_diversify":
        return coupling("coupling", 0.5, -size * TIME, over_time=True)
    if rule == "dimension_tracks_rank":
        shared = size * p.jagged(over_time=True)
        return dimension(shared, over_time=True) | rank(shared)
    if rule == "geometry_follows_curvature":
        shared = size * p.jagged(over_time=True)
        top = p.table("hessian_eigenvalue", 200, 0.1, shared, over_time=True, rank=1)
        return rank(shared) | {"optimization": top[top["layer"] == NAMES[0]]}
    if rule == "like_spectra_like_layers":
        shared = size * p.jagged(over_time=False)
        gaps = np.abs(np.diff(shared, append=0))
        return p.adjacent("cka", -gaps) | {"spectrum": p.table("entropy", 3, 0.01, shared)}
    if rule == "similar_is_removable":
        shared = size * p.jagged(over_time=False)
        both = (
            p.table("input_similarity", 0.7, 0.002, shared),
            p.table("loss_change", 1, 0.01, -shared),
        )
        return {"redundancy": pd.concat(both)}
    if rule == "layers_moved":
        effect = -size * at_block(7)  # the claim is false only if no block lies below the level
        return {"stability": p.table("first_to_last_debiased", 0.95, 0.002, effect, floor=True)}
    if rule == "labels_readable":
        return {"probe": p.table("probe", 0.2, 0.002, size, chance=0.2)}
    if rule == "no_direction_dominates":
        return {"spectrum": p.table("anisotropy", 0.5, 0.002, -size)}
    if rule == "clusters_sharpen":
        return {"separability": separable(0.75, size * (DEPTH > 0.5))}
    if rule == "separable_in_2d":
        return {"separability": separable(0.9, size)}
    if rule == "clusters_from_context":
        control = separable(0.75, 0, control="shuffled_labels")
        return {"separability": separable(0.8, size), "controls": control}
    if rule == "one_dimensional":
        both = (p.table(f"participation_ratio{end}", 2, 0.01, -size) for end in ("", "_raw"))
        return {"participation_ratio": pd.concat(both)}
    if rule == "solves_the_task":
        return {"behaviour": p.table("accuracy", 0.75, 0.002, size, control="", pooling="")}
    assert rule == "concepts_in_order"
    return {"order": p_values(p, size)}


def p_values(p, size):
    """Each is uniform at a `size` of 0, and those of neighbouring blocks are alike."""
    scores = np.array([p.shape(p.rng, len(BLOCKS)) for _ in range(50)])
    scores += p.rng.standard_normal(scores.shape) + p.rng.standard_normal((50, 1))
    value = norm.sf(scores[0] / scores.std(axis=0) + size)
    return p.table("p_value", 0, 0).assign(value=value, low=value, high=value)


def share_supported(rule, null, size, trials):
    verdicts = []
    for rng in map(np.random.default_rng, range(trials)):
        count = max(null.seeds, 2) if rule == "dip_holds_everywhere" else null.seeds
        planters = [Planter(rng, null.shape, seed) for seed in range(count)]
        seeds = [Evidence(tables(rule, p, size), p.seed, "cls") for p in planters]
        claim = next((claim for claim in CLAIMS if claim.name == rule), None)
        found = judge_claim(claim, seeds) if claim else transition.agreement(seeds)
        verdicts.append(found["verdict"])
    return verdicts.count("supported") / trials
