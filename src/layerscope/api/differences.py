"""`difference`: how far two measured values differ, with an interval of its own."""

import numpy as np
import pandas as pd

from layerscope.errors import InputError
from layerscope.reporting.paired import (
    BOUNDS,
    Perturbation,
    across_seeds,
    bounds,
    directions_of,
    independent_seeds,
)
from layerscope.storage.tables import PLACES

AT_ONCE = 1000


def difference(first: pd.DataFrame | pd.Series, second: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Subtract the values of some rows from those of others, with a 95% interval.

    Two values that were measured on the same samples err together, so their difference is often
    clear even where their own intervals overlap. The interval allows for that.

    Parameters
    ----------
    first, second : DataFrame or Series
        Rows of tables from `measure` or `load`, such as those of two layers, two checkpoints or two
        models. They are matched on the columns that vary on both sides. One row alone is matched
        with every row of the other side.

    Returns
    -------
    DataFrame
        The columns that tell the rows apart, and `first` minus `second` as `value`, `low` and
        `high`. `paired` is False where a row has no error pattern, so that the errors were taken
        to be independent. Several seeds are averaged, and their spread widens the interval.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> x = np.random.default_rng(0).normal(size=(200, 10))
    >>> table = ls.measure({"round": x, "longer": x * np.linspace(1, 1.4, 10)}, "spectrum")
    >>> ranks = table[table["statistic"] == "effective_rank"].set_index("layer")
    >>> bool(ranks.loc["longer", "high"] > ranks.loc["round", "low"])  # the intervals overlap
    True
    >>> bool(ls.difference(ranks.loc["longer"], ranks.loc["round"])["high"].item() < 0)
    True
    """
    sides = [_as_table(rows) for rows in (first, second)]
    varying = [
        [name for name in PLACES if name in side and side[name].nunique(dropna=False) > 1]
        for side in sides
    ]
    shared = [name for name in varying[0] if name in varying[1]]
    keys = list(dict.fromkeys(varying[0] + varying[1]))
    places = [
        side[own].assign(**{place: np.arange(len(side))})
        for side, own, place in zip(sides, varying, ("_first", "_second"), strict=True)
    ]
    pairs = pd.merge(*places, on=shared) if shared else pd.merge(*places, how="cross")
    if pairs.empty or (pairs.duplicated(keys).any() if keys else len(pairs) > 1):
        raise InputError(
            "the rows cannot be matched one to one. Each side must come from one run, and both "
            f"must have the same values in the columns that vary: {', '.join(keys) or 'none'}."
        )
    a, b = sides[0].iloc[pairs["_first"]], sides[1].iloc[pairs["_second"]]
    found, perturbation = pairs[keys].reset_index(drop=True), Perturbation()
    parts = (slice(start, start + AT_ONCE) for start in range(0, len(a), AT_ONCE))
    found[BOUNDS] = np.vstack(
        [bounds(perturbation.draws(a[part]) - perturbation.draws(b[part])).T for part in parts]
    )
    found["paired"] = directions_of(a).any(axis=1) & directions_of(b).any(axis=1)
    return _over_seeds(found, keys) if "seed" in keys else found


def _as_table(rows: pd.DataFrame | pd.Series) -> pd.DataFrame:
    table = rows.to_frame().T if isinstance(rows, pd.Series) else rows
    if not (isinstance(table, pd.DataFrame) and len(table) and {*BOUNDS} <= {*table}):
        raise InputError("each side must be one or more rows of a table from `measure` or `load`.")
    return table.reset_index(drop=not any(table.index.names))


def _over_seeds(found: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    others = [name for name in keys if name not in ("seed", "seed_b")]
    groups = found.groupby(others, dropna=False, sort=False) if others else [((), found)]
    rows = [
        (
            *place,
            *across_seeds(seeds[BOUNDS].to_numpy(), independent_seeds(seeds)),
            seeds["paired"].all(),
        )
        for place, seeds in groups
    ]
    return pd.DataFrame(rows, columns=[*others, *BOUNDS, "paired"])
