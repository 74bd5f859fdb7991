"""The claims of TGO-II (Kapil and Upla), and the questions that its section 7 leaves open."""

from functools import partial

import numpy as np
import pandas as pd

from layerscope.errors import Undefined
from layerscope.reporting.findings import transition
from layerscope.reporting.findings.verdicts import (
    Claim,
    Effect,
    Evidence,
    correlated,
    enough,
)
from layerscope.reporting.summaries import block_mean, left_out


def change(e: Evidence, table: str, statistic: str, sign: int = 1) -> Effect:
    rows, every = e.through_training(table, statistic), e.rows(table, statistic)
    draws = e.draws(rows)
    shown = pd.concat(
        [block_mean(every[every["checkpoint"].isin([e.untrained])]), rows.iloc[[0, -1]]]
    )
    details = [f"{r.value:.3g} at {r.unit} {r.checkpoint}" for r in shown.itertuples()]
    details.append(left_out(e.trained(table, statistic)))
    return Effect(sign * (draws[:, -1] - draws[:, 0]), ", ".join(filter(None, details)))


def levels_off(e: Evidence) -> Effect:
    rows = e.through_training("twonn", "twonn", 3)
    numbers, draws = rows["checkpoint"].to_numpy(float), e.draws(rows)
    middle = (numbers[0] + numbers[-1]) / 2
    midway = draws @ [np.interp(middle, numbers, each) for each in np.eye(len(numbers))]
    early, late = midway - draws[:, 0], draws[:, -1] - midway
    return Effect(
        early - 2 * np.abs(late),
        f"{early[0]:+.2f} in the first half, {late[0]:+.2f} in the second",
    )


def peaks_in_the_middle(e: Evidence) -> Effect:
    rows = e.through_depth("twonn", "twonn", 3)
    quarter, ends = max(len(rows) // 4, 1), e.draws(rows.iloc[[0, -1]])
    highest = rows.iloc[int(rows["value"].argmax())]
    return Effect(
        e.mean(rows.iloc[quarter:-quarter]) - ends.max(axis=1),
        f"highest at {highest['layer']}: {highest['value']:.1f}",
    )


def coupled(e: Evidence) -> Effect:
    rows = e.through_depth("token_covariance", "coupling_residual")
    value, chance = rows["value"].mean(), rows["chance"].mean()
    return Effect(e.mean(rows) - chance, f"{value:.3f}, against {chance:.3f} by chance", 0.05)


def tracks_rank(e: Evidence) -> Effect:
    dimension = e.through_training("twonn", "twonn")
    rank = e.through_training("spectrum", "effective_rank")
    dimension, rank = (
        enough(a[a["checkpoint"].isin(b["checkpoint"])], 5, "trained checkpoints")
        for a, b in ((dimension, rank), (rank, dimension))
    )
    # A random walk's step grows with the root of its time, and checkpoints may be spaced unevenly.
    scale = np.sqrt(np.diff(rank["checkpoint"].to_numpy(float)))
    in_dimension, in_rank = (np.diff(e.draws(rows), axis=1) / scale for rows in (dimension, rank))
    return correlated(in_dimension, in_rank, detail=f"over {len(scale)} steps")


def spectra_predict_similarity(e: Evidence) -> Effect:
    """Only adjacent blocks count, since blocks that lie far apart differ in every respect."""
    pairs = enough(transition.neighbours(e, "cka"), 4, "pairs of adjacent blocks")
    entropy = e.through_depth("spectrum", "entropy").set_index("layer")
    if not {*pairs["layer_a"], *pairs["layer_b"]} <= {*entropy.index}:
        raise Undefined("some blocks have no spectrum")
    layers = [pairs["layer_a"].iloc[0], *pairs["layer_b"]]
    gaps = np.abs(np.diff(e.draws(entropy.loc[layers]), axis=1))
    return correlated(-gaps, e.draws(pairs), by_rank=True)


def semantic_expansion(e: Evidence) -> Effect:
    probe, dimension = change(e, "semantic", "probe"), change(e, "twonn", "twonn")
    relative = dimension.draws / e.through_training("twonn", "twonn")["value"].iloc[0]
    return Effect(
        np.minimum(probe.draws, relative),
        f"probe accuracy {probe.detail}; dimension {dimension.detail}",
    )


def similar_is_removable(e: Evidence) -> Effect:
    similarity, cost = (
        e.through_depth("redundancy", name, 5) for name in ("input_similarity", "loss_change")
    )
    similarity, cost = (
        enough(a[a["layer"].isin(b["layer"])], 5, "blocks")
        for a, b in ((similarity, cost), (cost, similarity))
    )
    cheapest = cost.iloc[int(cost["value"].argmin())]
    detail = f"cheapest to skip is {cheapest['layer']}: {cheapest['value']:+.3f}"
    rise, fall = (np.diff(draws, axis=1) for draws in (e.draws(similarity), -e.draws(cost)))
    return correlated(rise, fall, by_rank=True, detail=detail)


def follows_curvature(e: Evidence) -> Effect:
    top = e.rows("optimization", "hessian_eigenvalue")
    rank = block_mean(e.rows("spectrum", "effective_rank"))
    top = enough(
        top[(top["rank"] == 1) & top["checkpoint"].isin(rank["checkpoint"])],
        5,
        "checkpoints of `optimization`",
    )
    rank = rank[rank["checkpoint"].isin(top["checkpoint"])]
    in_top, in_rank = (
        np.abs(np.diff(np.log(e.draws(rows).clip(1e-3 * rows["value"].max())), axis=1))
        for rows in (top, rank)
    )
    return correlated(in_top, in_rank, detail=f"over {len(top) - 1} steps")


def _paper(section: str) -> str:
    return f"TGO-II {section}"


FALLS = (
    "The fall in mean {} over blocks, from the first trained checkpoint to the last, is above 0."
)
DIP = (
    "At the last checkpoint, a pair of adjacent blocks has {} lower than a pair within two blocks "
    "on each side of it: by over 0.02, and by more than a random walk as rough as this curve would."
)
CLAIMS = (
    Claim(
        "cka_falls",
        _paper("4.2"),
        "CKA between layers falls through training.",
        "the fall in mean CKA between blocks through training",
        FALLS.format("CKA"),
        "cka_by_epoch",
        ("cka",),
        partial(change, table="cka", statistic="cka", sign=-1),
        series=True,
    ),
    Claim(
        "svcca_falls",
        _paper("4.1"),
        "SVCCA between layers falls through training.",
        "the fall in mean SVCCA between blocks through training",
        FALLS.format("SVCCA"),
        "svcca_by_epoch",
        ("svcca",),
        partial(change, table="svcca", statistic="svcca", sign=-1),
        series=True,
    ),
    Claim(
        "cka_dips",
        _paper("5.4"),
        "Adjacent CKA has a dip: a transition zone.",
        "the depth of the deepest dip in the CKA of adjacent blocks",
        DIP.format("CKA"),
        "cka_adjacent",
        ("cka",),
        partial(transition.dips, table="cka"),
    ),
    Claim(
        "svcca_dips",
        _paper("5.4"),
        "Adjacent SVCCA has a dip.",
        "the depth of the deepest dip in the SVCCA of adjacent blocks",
        DIP.format("SVCCA"),
        "svcca_adjacent",
        ("svcca",),
        partial(transition.dips, table="svcca"),
    ),
    Claim(
        "dip_at_blocks_4_5",
        _paper("4.2"),
        "Adjacent CKA is lowest between blocks 4 and 5.",
        "the lowest CKA of other adjacent blocks minus that of blocks 4 and 5",
        "The lowest CKA of any other adjacent pair, minus that pair's, is above 0.",
        "cka_adjacent",
        ("cka",),
        transition.lowest_at_four_and_five,
    ),
    Claim(
        "dimension_rises",
        _paper("4.3"),
        "Intrinsic dimension rises through training.",
        "the rise in the blocks' mean dimension through training",
        "The rise in mean TwoNN over blocks, from the first trained checkpoint to the last, is "
        "above 0.",
        "twonn_by_epoch",
        ("twonn",),
        partial(change, table="twonn", statistic="twonn"),
        series=True,
    ),
    Claim(
        "dimension_levels_off",
        _paper("4.3"),
        "Having risen, dimension levels off.",
        "the rise in dimension in the first half of training minus twice its later change",
        "The rise in the first half of training, minus twice the change in the second, is above 0. "
        "The midpoint is interpolated between checkpoints.",
        "twonn_by_epoch",
        ("twonn",),
        levels_off,
        series=True,
    ),
    Claim(
        "dimension_peaks_midway",
        _paper("4.3"),
        "Dimension peaks at middle depth.",
        "the dimension of the middle blocks minus that of the higher end block",
        "Mean TwoNN of the middle half of the blocks, minus that of the higher end block, is above "
        "0.",
        "twonn_by_layer",
        ("twonn",),
        peaks_in_the_middle,
    ),
    Claim(
        "tokens_stay_coupled",
        _paper("4.4"),
        "Tokens stay coupled beyond chance.",
        "the blocks' mean residual coupling minus its chance level",
        "At the last checkpoint, mean coupling without position means exceeds chance by over 0.05.",
        "coupling_by_layer",
        ("token_covariance",),
        coupled,
    ),
    Claim(
        "tokens_diversify",
        _paper("5.1"),
        "Tokens diversify through training.",
        "the fall in the blocks' mean coupling through training",
        FALLS.format("coupling"),
        "coupling_by_epoch",
        ("token_covariance",),
        partial(change, table="token_covariance", statistic="coupling", sign=-1),
        series=True,
    ),
    Claim(
        "dimension_tracks_rank",
        _paper("5.3"),
        "Dimension tracks effective rank.",
        "the correlation between the changes in dimension and in effective rank",
        "From one trained checkpoint to the next, the changes in their means over blocks correlate "
        "by more than 0.5, and more than luck allows.",
        "twonn_by_epoch",
        ("twonn", "spectrum"),
        tracks_rank,
        other_figures="effective_rank_by_epoch",
        within=(-1, 1),
        series=True,
    ),
    Claim(
        "like_spectra_like_layers",
        _paper("1.1"),
        "Layers with similar spectra have similar representations.",
        "the rank correlation of adjacent blocks' CKA with their nearness in spectral entropy",
        "Over adjacent blocks, the rank correlation of CKA with nearness in spectral entropy is "
        "above 0.5, and more than luck allows.",
        "effective_rank_by_layer",
        ("spectrum", "cka"),
        spectra_predict_similarity,
        other_figures="cka_adjacent",
        within=(-1, 1),
    ),
    Claim(
        "semantic_expansion",
        _paper("5.2"),
        "As dimension grows, layers hold more about the labels.",
        "the smaller of the rise in probe accuracy and the relative rise in dimension",
        "The smaller of the rise in mean probe accuracy and the relative rise in mean TwoNN is "
        "above 0.",
        "semantic_by_epoch",
        ("semantic", "twonn"),
        semantic_expansion,
        other_figures="twonn_by_epoch",
        series=True,
    ),
    Claim(
        "attention_changes_at_dip",
        _paper("7.3"),
        "Attention changes at the transition zone.",
        "the step in attention entropy at the dip",
        "The step in attention entropy at the CKA dip is larger than a t-test against the other "
        "steps allows at the 5% level.",
        "attention_by_layer",
        ("attention", "cka"),
        transition.attention_changes_there,
        other_figures="cka_adjacent",
    ),
    Claim(
        "similar_is_removable",
        _paper("7.5"),
        "A block that resembles its input can be skipped.",
        "the rank correlation of rises in input similarity with falls in the cost of skipping",
        "From one block to the next, the rank correlation of the rise in that similarity with the "
        "fall in the cost of skipping is above 0.5, and more than luck allows.",
        "redundancy_by_similarity",
        ("redundancy",),
        similar_is_removable,
        within=(-1, 1),
    ),
    Claim(
        "geometry_follows_curvature",
        _paper("7.4"),
        "Geometry changes when curvature does.",
        "the correlation between the sizes of the changes in curvature and in effective rank",
        "Between checkpoints, the sizes of the steps in log top eigenvalue and in log effective "
        "rank correlate by more than 0.5, and more than luck allows.",
        "curvature",
        ("optimization", "spectrum"),
        follows_curvature,
        other_figures="effective_rank_by_epoch",
        within=(-1, 1),
        series=True,
    ),
)
