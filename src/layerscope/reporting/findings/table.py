"""A run's findings: one row for each claim that its tables bear on."""

import pandas as pd

from layerscope.reporting.findings import general, in_context, paper, transition
from layerscope.reporting.findings.verdicts import Tables, judge_claim

CLAIMS = (*general.CLAIMS, *paper.CLAIMS, *in_context.CLAIMS)
COLUMNS = [
    "claim",
    "verdict",
    "effect",
    "low",
    "high",
    "threshold",
    "statement",
    "detail",
    "rule",
    "scope",
    "pooling",
    "source",
    "figure",
]
AGREEMENT = {
    "claim": "dip_holds_everywhere",
    "source": "TGO-II 5.4",
    "statement": "The CKA dip holds across seeds and poolings.",
    "rule": "Every seed and pooling has a clear dip, all within one block; it takes two seeds to "
    "support this. Dips further apart, or one that is clearly absent, refute it even in one seed. "
    "The effect is the share that agree.",
    "figure": "cka_adjacent",
}


def findings(tables: Tables) -> pd.DataFrame:
    """Claims are judged on the run's first pooling, which for a ViT is the paper's class token."""
    seeds = sorted({int(seed) for table in tables.values() for seed in table["seed"].unique()})
    poolings = [
        p
        for p in dict.fromkeys(p for table in tables.values() for p in table["pooling"].unique())
        if p not in ("", "tokens")
    ]
    shared = {
        "scope": f"{len(seeds)} seeds" if len(seeds) > 1 else "this run only (one seed)",
        "pooling": next(iter(poolings), ""),
    }
    rows = []
    for claim in CLAIMS:
        if set(claim.tables) <= tables.keys() and (
            not claim.series or tables[claim.tables[0]]["checkpoint"].nunique() > 1
        ):
            about = {
                name: getattr(claim, name) for name in ("source", "statement", "rule", "figure")
            }
            rows.append(
                {"claim": claim.name}
                | about
                | shared
                | judge_claim(claim, tables, seeds, shared["pooling"])
            )
            if claim.name == "dip_at_blocks_4_5":
                rows.append(
                    shared
                    | AGREEMENT
                    | transition.agreement(tables, seeds, poolings)
                    | {"pooling": " and ".join(poolings)}
                )
    return pd.DataFrame(rows, columns=COLUMNS)
