"""A run's findings: one row for each claim that its tables bear on."""

from contextlib import suppress
from typing import Any

import pandas as pd

from layerscope.numerics.intervals import joined
from layerscope.reporting.findings import general, in_context, paper, transition
from layerscope.reporting.findings.verdicts import Evidence, Tables, Untestable, judge_claim

CLAIMS = (*general.CLAIMS, *paper.CLAIMS, *in_context.CLAIMS)
COLUMNS = [
    "claim",
    "verdict",
    "effect",
    "low",
    "high",
    "threshold",
    "statement",
    "finding",
    "detail",
    "rule",
    "scope",
    "pooling",
    "source",
    "figure",
    "other_figures",
]
AGREEMENT = {
    "claim": "dip_holds_everywhere",
    "source": "TGO-II 5.4",
    "statement": "The CKA dip holds across seeds and poolings.",
    "rule": "Every seed and pooling has a clear dip, all within one block. Dips further apart, or "
    "one that is clearly absent, refute it. The effect is the share that agree.",
    "figure": "cka_adjacent",
    "other_figures": "",
}


def findings(tables: Tables, untrained: int | None = None) -> pd.DataFrame:
    """Claims are judged on the run's first pooling, which for a ViT is the paper's class token.

    `untrained` is the checkpoint that is known to hold no trained weights, if there is one.
    """
    seeds = sorted({int(seed) for table in tables.values() for seed in table["seed"].unique()})
    named = (pooling for table in tables.values() for pooling in table["pooling"].unique())
    poolings = [name for name in dict.fromkeys(named) if name not in ("", "tokens")] or [""]
    scope = f"{len(seeds)} seeds" if len(seeds) > 1 else "this run only (one seed)"

    def evidence(*wanted: str) -> list[Evidence]:
        return [Evidence(tables, seed, pooling, untrained) for seed in seeds for pooling in wanted]

    rows = []
    for claim in (each for each in CLAIMS if set(each.tables) <= tables.keys()):
        with suppress(Untestable):
            if claim.series and tables[claim.tables[0]]["checkpoint"].nunique() < 2:
                continue
            about = {
                name: getattr(claim, name)
                for name in ("source", "statement", "rule", "figure", "other_figures")
            }
            verdicts = {pooling: judge_claim(claim, evidence(pooling)) for pooling in poolings}
            rows.append({"claim": claim.name, "scope": scope} | about | _with_dissent(verdicts))
        with suppress(Untestable):
            if claim.name == "dip_at_blocks_4_5":
                shared = {"scope": scope, "pooling": " and ".join(poolings)}
                rows.append(AGREEMENT | shared | transition.agreement(evidence(*poolings)))
    return pd.DataFrame(rows, columns=COLUMNS)


def _with_dissent(verdicts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The first pooling's verdict. Its detail names each pooling that gives another."""
    (pooling, first), *others = verdicts.items()
    dissent = (
        f"under `{name}` pooling it is {other['verdict']}"
        for name, other in others
        if other["verdict"] != first["verdict"]
    )
    detail = joined(first["detail"], *dissent)
    return {"pooling": pooling} | first | {"detail": detail}
