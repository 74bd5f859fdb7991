"""Questions that any run raises, apart from the two sources."""

from layerscope.reporting.findings.verdicts import Claim, Effect, Evidence

SOURCE = "Layerscope"


def moved(e: Evidence) -> Effect:
    rows = e.through_depth("stability", "first_to_last")
    ordered = rows.sort_values("value")
    most, least = (f"{r.layer} (CKA {r.value:.3f})" for r in ordered.iloc[[0, -1]].itertuples())
    return Effect(e.draws(rows).min(axis=1), f"most at {most}, least at {least}", 0.95)


def readable(e: Evidence) -> Effect:
    rows = e.through_depth("probe", "probe")
    best, chance = rows.iloc[int(rows["value"].argmax())], rows["chance"].mean()
    detail = f"best at {best['layer']}: {best['value']:.2f}, against {chance:.2f} by chance"
    return Effect(e.mean(rows) - chance, detail)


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
        "The lowest CKA of a block at the first checkpoint with itself at the last is below 0.95.",
        "movement",
        ("stability",),
        moved,
        series=True,
        below=True,
    ),
    Claim(
        "labels_readable",
        SOURCE,
        "A linear probe can read the labels.",
        "Probe accuracy, averaged over blocks, is above chance.",
        "probe",
        ("probe",),
        readable,
    ),
    Claim(
        "no_direction_dominates",
        SOURCE,
        "No single direction dominates a block, and with it CKA and PCA.",
        "In every block, the first principal component holds under half of the variance.",
        "spectra",
        ("spectrum",),
        spread,
        below=True,
    ),
)
