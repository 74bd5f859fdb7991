"""The claims of the blog post "Visualizing model's thought", on in-context geometry."""

from layerscope.errors import Undefined
from layerscope.reporting.findings.verdicts import Claim, Effect, Evidence
from layerscope.reporting.summaries import require_values

SEPARABILITY = "pairwise_with_intercept"
SOURCE = "Visualizing model's thought"


def sharpen(e: Evidence) -> Effect:
    rows = e.through_depth("separability", SEPARABILITY, 2)
    third = max(len(rows) // 3, 1)
    early, late = e.mean(rows.iloc[:third]), e.mean(rows.iloc[-third:])
    return Effect(
        late - early, f"{early[0]:.2f} in the first third of the blocks, {late[0]:.2f} in the last"
    )


def one_dimensional(e: Evidence) -> Effect:
    centred, raw = (
        e.through_depth("participation_ratio", f"participation_ratio{variant}")
        for variant in ("", "_raw")
    )
    return Effect(
        e.mean(centred),
        f"uncentred and with outliers, the median is {raw['value'].median():.2f}",
        2.0,
    )


def separable(e: Evidence) -> Effect:
    last = require_values(e.at_every_block("separability", SEPARABILITY).iloc[-1:])
    chance = last["chance"].iloc[0]
    if chance + 0.05 >= 1:
        raise Undefined(f"chance is {chance:.2f}: some labels have too few samples")
    return Effect(e.mean(last), f"chance is {chance:.2f}", max(0.9, chance + 0.05))


def from_context(e: Evidence) -> Effect:
    rows = e.through_depth("separability", SEPARABILITY)
    controls = e.through_depth("controls", SEPARABILITY)
    late = rows.iloc[-max(len(rows) // 3, 1) :]
    shuffled = controls[
        (controls["control"] == "shuffled_labels") & controls["layer"].isin(late["layer"])
    ]
    real, control = e.mean(late), e.mean(shuffled)
    return Effect(
        real - control,
        f"{real[0]:.2f} with the true labels in the prompt, {control[0]:.2f} with shuffled ones",
        0.05,
    )


def solves(e: Evidence) -> Effect:
    rows = e.rows("behaviour", "accuracy")
    full = rows[rows["control"] == ""].iloc[-1:]
    return Effect(
        e.mean(full), f"{full['note'].iloc[0]} right; chance is {full['chance'].iloc[0]:.2f}", 0.75
    )


def in_order(e: Evidence) -> Effect:
    rows = e.through_depth("order", "p_value")
    draws = e.draws(rows[["value", "low", "high"]].median().to_frame().T)[:, 0]
    # Twice the median of p-values is a p-value, however they depend on one another.
    return Effect(draws, f"p < 0.05 at {(rows['value'] < 0.05).sum()} of {len(rows)} blocks", 0.025)


CLAIMS = (
    Claim(
        "clusters_sharpen",
        SOURCE,
        "Clusters sharpen with depth.",
        "the rise in pairwise separability from the first third of the blocks to the last",
        "Pairwise separability with an intercept is higher in the last third of the blocks than in "
        "the first.",
        "separability_pairwise",
        ("separability",),
        sharpen,
    ),
    Claim(
        "one_dimensional",
        SOURCE,
        "The representation is about one-dimensional.",
        "the blocks' mean participation ratio",
        "The centred participation ratio, averaged over blocks, is below 2.",
        "effective_dimension",
        ("participation_ratio",),
        one_dimensional,
        below=True,
    ),
    Claim(
        "separable_in_2d",
        SOURCE,
        "Labels are separable in two dimensions.",
        "the pairwise separability at the last block",
        "At the last block, pairwise separability with an intercept is above 0.9, and 0.05 above "
        "chance.",
        "separability_pairwise",
        ("separability",),
        separable,
        within=(0, 1),
    ),
    Claim(
        "clusters_from_context",
        SOURCE,
        "The clusters come from the context.",
        "the fall in pairwise separability when the prompt's labels are shuffled",
        "Shuffling the prompt's labels lowers pairwise separability in the last third of the "
        "blocks by over 0.05.",
        "separability_pairwise",
        ("separability", "controls"),
        from_context,
    ),
    Claim(
        "solves_the_task",
        SOURCE,
        "The model solves the task.",
        "the accuracy on held-out queries",
        "With the most examples, accuracy on held-out queries is above 0.75.",
        "accuracy_by_shots",
        ("behaviour",),
        solves,
        within=(0, 1),
    ),
    Claim(
        "concepts_in_order",
        SOURCE,
        "The model keeps these concepts in order.",
        "the median permutation p-value over blocks",
        "The median permutation p-value over blocks is below 0.025.",
        "concept_order",
        ("order",),
        in_order,
        within=(0, 1),
        below=True,
    ),
)
