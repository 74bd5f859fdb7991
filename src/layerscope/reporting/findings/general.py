"""Questions that any run raises, apart from the two sources."""

import numpy as np

from layerscope.reporting.findings.verdicts import Claim, Effect, Evidence
from layerscope.reporting.summaries import of

SOURCE = "Layerscope"


def moved(e: Evidence) -> Effect:
    rows = e.through_depth("stability", "first_to_last_debiased").sort_values("value")
    most, least = (f"{r.layer} ({r.value:.3f})" for r in rows.iloc[[0, -1]].itertuples())
    lowest = e.draws(rows.iloc[:1], searched=len(rows))[:, 0]
    return Effect(lowest, f"most at {most}, least at {least}", 0.95)


def readable(e: Evidence) -> Effect:
    rows = e.through_depth("probe", "probe")
    best, chance = rows.iloc[int(rows["value"].argmax())], rows["chance"].mean()
    detail = f"best at {best['layer']}: {best['value']:.2f}, against {chance:.2f} by chance"
    effect = e.mean(rows) - chance
    if "controls" in e.tables and len(of(e.tables["controls"], "probe")):
        # In a sorted prompt, a token's position alone gives its label away.
        controls = e.through_depth("controls", "probe")
        shuffled = controls[controls["control"] == "shuffled_order"]
        if len(shuffled):
            effect = np.minimum(effect, e.mean(shuffled) - shuffled["chance"].mean())
            detail += f"; {shuffled['value'].mean():.2f} on average once the examples are shuffled"
    return Effect(effect, detail)


def spread(e: Evidence) -> Effect:
    rows = e.through_depth("spectrum", "anisotropy")
    worst = rows.iloc[int(rows["value"].argmax())]
    detail = f"one direction holds {worst['value']:.0%} of the variance at {worst['layer']}"
    return Effect(e.draws(rows).max(axis=1), detail, 0.5)


CLAIMS = (
    Claim(
        "layers_moved",
        SOURCE,
        "Some block has moved between the first checkpoint and the last.",
        "the lowest debiased CKA of a block between the first checkpoint and the last",
        "The lowest debiased CKA of a block at the first checkpoint with itself at the last is "
        "below 0.95, allowing for the search.",
        "movement",
        ("stability",),
        moved,
        within=(-1, 1),
        series=True,
        below=True,
    ),
    Claim(
        "labels_readable",
        SOURCE,
        "A linear probe can read the labels.",
        "the blocks' mean probe accuracy minus its chance level",
        "Probe accuracy, averaged over blocks, is above chance. For a task, it also is when the "
        "examples are shuffled.",
        "probe",
        ("probe",),
        readable,
    ),
    Claim(
        "no_direction_dominates",
        SOURCE,
        "No single direction dominates a block, and with it CKA and PCA.",
        "the largest share of a block's variance that lies in one direction",
        "In every block, the first principal component holds under half of the variance.",
        "spectra",
        ("spectrum",),
        spread,
        within=(0, 1),
        below=True,
    ),
)
