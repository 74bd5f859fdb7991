"""Each rule on planted tables where its claim is true, where it is false, and on noise."""

from itertools import product

import numpy as np
import pandas as pd
import planted_tables
import pytest
from support import values
from test_intervals import streamed

import layerscope as ls
from layerscope.metrics import cka, spectrum, svcca, token_covariance, twonn
from layerscope.metrics.interface.view import View
from layerscope.reporting.findings.table import CLAIMS, findings
from layerscope.storage.tables import tidy

EPOCHS, BLOCKS = (0, 1, 2, 4, 6, 8, 10), range(1, 9)
JUMPS = dict(zip(EPOCHS, (1, 1.1, 4, 4.1, 12, 12.5, 13), strict=True))
STEADY = dict(zip(EPOCHS, (1, 4, 4.1, 12, 12.1, 30, 31), strict=True))
JAGGED = np.array([3, 1, 7, 2, 8, 4, 9, 0.5, 6])


def table(statistics, seeds=(0,), pairs=False, poolings=("cls",), margin=0.004, **extra):
    """`statistics` gives each value from its epoch and its block or blocks."""
    places = list(product(BLOCKS, BLOCKS) if pairs else product(BLOCKS))
    rows = []
    for (name, value), seed, pooling, epoch, place in product(
        statistics.items(), seeds, poolings, EPOCHS, places
    ):
        keys = dict(
            zip(
                ("layer_a", "layer_b") if pairs else ("layer",),
                (f"block_{b:02d}" for b in place),
                strict=True,
            )
        )
        v = value(epoch, *place)
        keys |= {
            "seed": seed,
            "checkpoint": epoch,
            "unit": "epoch",
            "pooling": pooling,
            "statistic": name,
        }
        rows.append(
            keys
            | {"value": v, "low": v - margin, "high": v + margin, "chance": 0.2, "note": ""}
            | extra
        )
    return tidy(rows)


def dip(after):
    return lambda e, a, b: 0.9 - 0.2 * (min(a, b) == after)


def similarity(name, value, **options):
    return {name: table({name: value}, pairs=True, **options)}


def dimension(value):
    return {"twonn": table({"twonn": value})}


def coupling(name, value):
    return {"token_covariance": table({name: value}, poolings=["tokens"])}


def separable(value):
    return {"separability": table({"pairwise_with_intercept": value})}


def rank(value):
    return {"spectrum": table({"effective_rank": value, "entropy": lambda e, b: JAGGED[:b].sum()})}


# For each claim: tables in which it holds if `yes`, and fails otherwise.
PLANTED = {
    "layers_moved": lambda yes: {
        "stability": table({"first_to_last_debiased": lambda e, b: 0.8 if yes and b == 7 else 0.99})
    },
    "labels_readable": lambda yes: {"probe": table({"probe": lambda e, b: 0.6 if yes else 0.18})},
    "no_direction_dominates": lambda yes: {
        "spectrum": table({"anisotropy": lambda e, b: 0.2 if yes or b != 3 else 0.9})
    },
    "cka_falls": lambda yes: similarity("cka", lambda e, a, b: 0.5 + (-0.02 if yes else 0.02) * e),
    "svcca_falls": lambda yes: similarity(
        "svcca", lambda e, a, b: 0.5 + (-0.02 if yes else 0.02) * e
    ),
    "cka_dips": lambda yes: similarity("cka", dip(3 if yes else 1)),
    "svcca_dips": lambda yes: similarity("svcca", dip(3 if yes else 7)),
    "dip_at_blocks_4_5": lambda yes: similarity("cka", dip(4 if yes else 6)),
    "dip_holds_everywhere": lambda yes: {
        "cka": tidy(
            row
            for pooling, after in (("cls", 3), ("mean", 3 if yes else 6))
            for row in table({"cka": dip(after)}, (0, 1), True, [pooling]).to_dict("records")
        )
    },
    "dimension_rises": lambda yes: dimension(lambda e, b: 20 + (e if yes else -e)),
    "dimension_levels_off": lambda yes: dimension(lambda e, b: min(e, 4) if yes else e),
    "dimension_peaks_midway": lambda yes: dimension(lambda e, b: 9 - abs(b - 5) if yes else b),
    "tokens_stay_coupled": lambda yes: coupling(
        "coupling_residual", lambda e, b: 0.6 if yes else 0.21
    ),
    "tokens_diversify": lambda yes: coupling(
        "coupling", lambda e, b: 0.5 + (-0.02 if yes else 0.02) * e
    ),
    "dimension_tracks_rank": lambda yes: (
        dimension(lambda e, b: JUMPS[e]) | rank(lambda e, b: 30 + JUMPS[e] * (1 if yes else -1))
    ),
    "like_spectra_like_layers": lambda yes: (
        rank(lambda e, b: 5)
        | similarity("cka", lambda e, a, b: 0.5 + JAGGED[min(a, b)] * (-0.05 if yes else 0.05))
    ),
    "semantic_expansion": lambda yes: (
        dimension(lambda e, b: 5 + e)
        | {"semantic": table({"probe": lambda e, b: 0.5 + (0.02 if yes else -0.02) * e})}
    ),
    "attention_changes_at_dip": lambda yes: (
        similarity("cka", dip(3))
        | {
            "attention": table(
                {"entropy": lambda e, b: 0.05 * b + (0.3 if yes else -0.05) * (b > 3)},
                poolings=[""],
            )
        }
    ),
    "similar_is_removable": lambda yes: {
        "redundancy": table(
            {
                "input_similarity": lambda e, b: JAGGED[b] / 10,
                "loss_change": lambda e, b: JAGGED[b] * (-1 if yes else 1),
            }
        )
    },
    "geometry_follows_curvature": lambda yes: (
        rank(lambda e, b: JUMPS[e])
        | {
            "optimization": table(
                {"hessian_eigenvalue": lambda e, b: (JUMPS if yes else STEADY)[e]}, rank=1
            ).query("layer == 'block_01'")
        }
    ),
    "clusters_sharpen": lambda yes: separable(lambda e, b: 0.75 + (0.02 if yes else -0.02) * b),
    "one_dimensional": lambda yes: {
        "participation_ratio": table(
            {
                "participation_ratio": lambda e, b: 1.4 if yes else 6,
                "participation_ratio_raw": lambda e, b: 1,
            }
        )
    },
    "separable_in_2d": lambda yes: separable(lambda e, b: 0.98 if yes else 0.7),
    "clusters_from_context": lambda yes: (
        separable(lambda e, b: 0.95)
        | {
            "controls": table(
                {"pairwise_with_intercept": lambda e, b: 0.7 if yes else 0.95},
                control="shuffled_labels",
            )
        }
    ),
    "solves_the_task": lambda yes: {
        "behaviour": table({"accuracy": lambda e, b: 0.95 if yes else 0.25}, control="")
    },
    "concepts_in_order": lambda yes: {
        "order": table({"p_value": lambda e, b: 0.003 if yes else 0.3}, margin=0)
    },
}


def verdicts(tables):
    return findings(tables, untrained=0).set_index("claim")


def test_every_claim_is_planted():
    assert set(PLANTED) == {claim.name for claim in CLAIMS} | {"dip_holds_everywhere"}


@pytest.mark.parametrize("claim", PLANTED)
def test_planted(claim):
    assert [verdicts(PLANTED[claim](yes)).loc[claim, "verdict"] for yes in (True, False)] == [
        "supported",
        "not supported",
    ]


def test_the_dip_is_located_and_one_seed_says_so():
    found = verdicts(PLANTED["cka_dips"](True))
    assert "block_03 and block_04" in found.loc["cka_dips", "detail"]
    assert set(found["scope"]) == {"this run only (one seed)"}
    assert "dip_holds_everywhere" not in found.index


def test_seeds_that_disagree_are_inconclusive():
    rows = (
        table({"twonn": lambda e, b, s=slope: 20 + s * e}, [seed]).to_dict("records")
        for seed, slope in enumerate((1, 0.8, -0.5))
    )
    assert (
        verdicts({"twonn": tidy(row for part in rows for row in part)}).loc[
            "dimension_rises", "verdict"
        ]
        == "inconclusive"
    )


def test_more_checkpoints_are_not_more_evidence():
    drifting = table({"twonn": lambda e, b: 10 + 0.02 * e}, margin=0.5)
    few = drifting[drifting["checkpoint"].isin([1, 10])]
    wide, narrow = (verdicts({"twonn": each}).loc["dimension_rises"] for each in (few, drifting))
    assert narrow["verdict"] == "inconclusive"
    assert narrow["low"] == pytest.approx(wide["low"], abs=0.1)


WITHOUT_EFFECT = {"one_dimensional": 6.0, "layers_moved": 0.99, "no_direction_dominates": 0.9}


def test_planted_tables_of_pure_noise_support_little():
    rng, found = np.random.default_rng(0), []
    for claim, _ in product(PLANTED, range(4)):
        tables = PLANTED[claim](False)
        for rows in tables.values():
            level = WITHOUT_EFFECT.get(claim, 0.2)
            rows["value"] = level + 0.02 * rng.standard_normal(len(rows))
            rows["low"], rows["high"] = rows["value"] - 0.04, rows["value"] + 0.04
        found.append(verdicts(tables).loc[claim, "verdict"])
    assert found.count("supported") <= 0.05 * len(found)


def test_metrics_of_pure_noise_support_little():
    found = []
    measures = {
        "cka": cka.measure,
        "svcca": lambda view: svcca.measure(view, 0.99, 5),
        "twonn": lambda view: twonn.measure(view, False),
        "spectrum": spectrum.measure,
    }
    for rng in map(np.random.default_rng, range(8)):
        views = {
            epoch: View({f"block_{b:02d}": rng.standard_normal((200, 8)) for b in BLOCKS})
            for epoch in range(1, 6)
        }
        keys = {"seed": 0, "unit": "epoch", "pooling": "cls"}
        tables = {
            name: tidy(
                keys | {"checkpoint": e} | row for e, view in views.items() for row in measure(view)
            )
            for name, measure in measures.items()
        }
        judged = verdicts(tables)["verdict"]
        assert judged.pop("no_direction_dominates") == "supported"  # which is true of noise
        found += list(judged)
    assert found.count("supported") <= 0.05 * len(found)


@pytest.mark.parametrize(
    "shared, verdict", [((1, 1, 32), "not supported"), ((300, 1, 32), "supported")]
)
def test_a_bias_that_independent_tokens_share_is_not_coupling(shared, verdict):
    rng = np.random.default_rng(0)
    moments = {
        "block_01": streamed(rng.standard_normal((300, 20, 32)) + 3 * rng.standard_normal(shared))
    }
    rows = tidy(
        {"seed": 0, "pooling": "tokens"} | row
        for row in token_covariance.measure(moments, "features")
    )
    assert rows["value"].iloc[0] > 0.9
    assert verdicts({"token_covariance": rows}).loc["tokens_stay_coupled", "verdict"] == verdict


def test_a_gap_in_the_layers_is_no_dip():
    rows = similarity("cka", lambda e, a, b: 1 - 0.1 * abs(a - b))["cka"]
    kept = ~rows[["layer_a", "layer_b"]].isin(["block_05", "block_06"]).any(axis=1)
    assert not {"cka_dips", "dip_at_blocks_4_5"} & {*verdicts({"cka": rows[kept]}).index}


def test_an_undefined_block_in_the_middle_is_no_dip():
    rows = similarity("cka", lambda e, a, b: np.nan if 4 in (a, b) else 0.9 - (a == 5) / 5)["cka"]
    rows.loc[rows["value"].isna(), "note"] = "block_04: constant"
    found = verdicts({"cka": rows}).loc["cka_dips"]
    assert found["verdict"] == "inconclusive" and "block_04: constant" in found["detail"]


@pytest.mark.parametrize("epoch, level", [(10, 2), (1, 30)])
def test_a_block_that_drops_out_is_no_trend(epoch, level):
    found = verdicts(dimension(lambda e, b: 10 if b != 3 else np.nan if e == epoch else level))
    assert found.loc["dimension_rises", "effect"] == 0
    assert "without 12% that are at times undefined" in found.loc["dimension_rises", "detail"]


@pytest.mark.parametrize(
    "curve, verdict",
    [
        ((8, 10, 14, 2), "not supported"),
        ((2, 3, 6, 14), "not supported"),
        ((2, 8, 9, 9), "supported"),
    ],
)
def test_the_halves_of_training_are_halves_on_any_schedule(curve, verdict):
    rows = table({"twonn": lambda e, b: dict(zip((1, 2, 4, 6), curve, strict=True)).get(e, 0)})
    rows = rows[rows["checkpoint"].isin([1, 2, 4, 6])]
    rows["checkpoint"] = rows["checkpoint"].replace({2: 10, 4: 100, 6: 1000})
    assert verdicts({"twonn": rows}).loc["dimension_levels_off", "verdict"] == verdict


@pytest.mark.parametrize(
    "rows",
    [
        separable(lambda e, b: np.nan if b == 8 else 0.98)["separability"],
        separable(lambda e, b: 0.99)["separability"].assign(chance=0.97),
    ],
    ids=["the last block has no value", "no score could pass"],
)
def test_separability_that_cannot_be_judged(rows):
    assert verdicts({"separability": rows}).loc["separable_in_2d", "verdict"] == "inconclusive"


def test_only_a_checkpoint_known_to_be_untrained_is_left_out():
    rows = table({"twonn": lambda e, b: {0: 5, 1: 20}.get(e, 19)}).query("checkpoint < 3")
    found = [findings({"twonn": rows}, untrained).set_index("claim") for untrained in (None, 0)]
    assert [each.loc["dimension_rises", "verdict"] for each in found] == [
        "supported",
        "not supported",
    ]


@pytest.mark.calibration
@pytest.mark.parametrize("rule", planted_tables.RULES)
def test_a_rule_finds_its_effect_and_nothing_in_curves_that_look_like_training(rule):
    """`make bench ARGS=verdicts` has ten times the trials. Here the nulls are pooled."""
    nulls, size = planted_tables.nulls_of(rule), planted_tables.effect_size(rule)
    false = [planted_tables.share_supported(rule, null, 0, 20) for null in nulls.values()]
    assert np.mean(false) <= 0.05 + 1e-9
    assert planted_tables.share_supported(rule, nulls["Sampling error alone"], size, 10) >= 0.8


def test_a_verdict_is_a_sentence_with_its_quantity_direction_and_pooling():
    found = [verdicts(PLANTED["cka_falls"](yes)).loc["cka_falls", "finding"] for yes in (1, 0)]
    start = "With `cls` pooling, the fall in mean CKA between blocks through training is"
    assert found[0].startswith(f"{start} 0.18 (95% interval 0.17")
    assert found[0].endswith("), which is clearly above 0.")
    assert found[1].startswith(f"{start} -0.18 (") and found[1].endswith("which is not above 0.")


def test_a_small_change_on_the_same_samples_is_clear_though_the_intervals_overlap():
    x, noise = np.random.default_rng(0).standard_normal((2, 200, 10))
    series = {e: {"block_01": x, "block_02": x + (1 + e / 50) * noise} for e in (1, 2)}
    rows = ls.measure(series, "cka")
    first, last = rows.query("statistic == 'cka' and layer_a < layer_b").itertuples()
    assert first.low < last.value < first.value < last.high
    assert verdicts({"cka": rows}).loc["cka_falls", "verdict"] == "supported"
    unpaired = rows.drop(columns="error_pattern")
    assert verdicts({"cka": unpaired}).loc["cka_falls", "verdict"] == "inconclusive"


def test_debiased_cka_decides_which_layer_changed_more():
    """A wide layer has a high chance level, which hides how much it has changed."""
    rng = np.random.default_rng(0)
    before = {"block_01": rng.normal(size=(100, 4)), "block_02": rng.normal(size=(100, 400))}
    sizes = dict(zip(before, (0.7, 1.2), strict=True))
    after = {name: x + sizes[name] * rng.normal(size=x.shape) for name, x in before.items()}
    rows = ls.measure({1: before, 2: after}, "stability")
    assert np.diff(values(rows, "first_to_last")) > 0
    assert (
        verdicts({"stability": rows}).loc["layers_moved", "detail"].startswith("most at block_02")
    )


def test_a_correlations_interval_stays_in_range():
    def costs(seed, sign):
        steps = {
            "input_similarity": lambda e, b: JAGGED[b],
            "loss_change": lambda e, b: sign * JAGGED[b],
        }
        return table(steps, [seed])

    found = verdicts({"redundancy": pd.concat([costs(0, -1), costs(1, -1), costs(2, 1)])})
    assert list(found.loc["similar_is_removable", ["low", "high"]]) == [-1, 1]


def test_a_probe_must_survive_the_shuffling_of_examples():
    for score, verdict in ((0.18, "not supported"), (0.5, "supported")):
        controls = table({"probe": lambda e, b, s=score: s}, control="shuffled_order")
        found = verdicts(PLANTED["labels_readable"](True) | {"controls": controls})
        assert found.loc["labels_readable", "verdict"] == verdict


def test_claims_about_more_blocks_than_there_are_are_left_out():
    rows = similarity("cka", dip(2))["cka"].query("layer_a < 'block_04' and layer_b < 'block_04'")
    assert list(verdicts({"cka": rows}).index) == ["cka_falls"]


def test_a_verdict_names_its_pooling_and_one_that_disagrees():
    sides = (("cls", lambda e, a, b: 0.9), ("mean", dip(3)))
    rows = pd.concat([table({"cka": value}, pairs=True, poolings=[name]) for name, value in sides])
    found = verdicts({"cka": rows} | PLANTED["tokens_stay_coupled"](True))
    assert list(found.loc[["cka_dips", "tokens_stay_coupled"], "pooling"]) == ["cls", "tokens"]
    assert found.loc["cka_dips", "detail"].endswith("under `mean` pooling it is supported")
    assert "pooling" not in found.loc["tokens_stay_coupled", "detail"]
