"""Selections and averages of table rows that figures and findings share."""

from itertools import pairwise

import pandas as pd

from layerscope.errors import CONSTANT, NARROW, NO_LABELS, OUTLIER, Undefined
from layerscope.layers import blocks, by_depth
from layerscope.reporting.paired import group_means

MOMENT = ["seed", "checkpoint", "unit", "pooling"]


def of(table: pd.DataFrame, statistic: str) -> pd.DataFrame:
    return table[table["statistic"] == statistic]


def at_last(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the last checkpoint. Runs that `plot` keeps apart as poolings each have one."""
    numbers = table["checkpoint"].fillna(-1)
    return table[numbers == numbers.groupby(table["pooling"]).transform("max")]


def first_seed(table: pd.DataFrame) -> pd.DataFrame:
    """The first seed's rows. Heads, or the axes of a projection, do not match across seeds."""
    return table[table["seed"] == table.groupby("pooling")["seed"].transform("first")]


def gaps(name: str, table: pd.DataFrame) -> list[str]:
    """Why values are missing, unless it is only that a layer is constant, as `pos_embed` is."""
    notes = table["note"][table["value"].isna()]
    notes = notes[~notes.str.endswith(CONSTANT) & ~notes.isin([OUTLIER, NO_LABELS, NARROW])]
    count = f"{len(notes):,} of {len(table):,}"
    return [f"{name}: {count} values are undefined; {notes.mode()[0]}."] if len(notes) else []


def why_undefined(rows: pd.DataFrame) -> str:
    return next(iter(rows["note"][rows["note"] != ""]), "no values")


def require_values(rows: pd.DataFrame) -> pd.DataFrame:
    if rows["value"].isna().all():
        raise Undefined(why_undefined(rows))
    return rows


def layers_of(table: pd.DataFrame) -> list[str]:
    """A table's layers by depth. One that only some runs have follows its predecessor there."""
    merged: list[str] = []
    for _, names in table.groupby("pooling", sort=False)[
        "layer" if "layer" in table else "layer_a"
    ]:
        place = 0
        for name in filter(None, names.unique()):
            if name not in merged:
                merged.insert(place, name)
            place = merged.index(name) + 1
    return by_depth(merged)


def pooled(rows: pd.DataFrame) -> pd.Series:
    """Each row's layer with its pooling, unless the user's arrays came without one."""
    plain = rows["pooling"].isin(["", "given"])
    return rows["layer"].where(plain, rows["layer"] + " (" + rows["pooling"] + ")")


def has_same_layers(pairs: pd.DataFrame) -> bool:
    """Whether the two models of a comparison have one architecture, as far as names show."""
    return set(pairs["layer_a"]) == set(pairs["layer_b"])


def of_blocks(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of blocks, or of pairs of different blocks."""
    names = blocks(layers_of(table))
    if "layer" in table:
        return table[table["layer"].isin(names)]
    a, b = table["layer_a"], table["layer_b"]
    return table[a.isin(names) & b.isin(names) & (a != b)]


def _steady(rows: pd.DataFrame) -> pd.Series:
    """Whether a row's block or pair has a value at every checkpoint where any has one."""

    def throughout(flags: pd.Series, keys: list[str], how: str) -> pd.Series:
        groups = [rows[key] for key in ("seed", "pooling", *keys) if key in rows]
        return flags.groupby(groups, dropna=False).transform(how)

    defined = rows["value"].notna()
    excused = ~throughout(defined, ["checkpoint"], "any")
    return throughout(defined | excused, ["layer", "layer_a", "layer_b"], "all")


def block_mean(table: pd.DataFrame) -> pd.DataFrame:
    """The mean over the same blocks at each checkpoint. One that dropped out would fake a trend."""
    rows = of_blocks(table)
    rows = rows[_steady(rows)]
    groups = rows.groupby(MOMENT, dropna=False, sort=False).ngroup().to_numpy()
    moments = rows[MOMENT].drop_duplicates().reset_index(drop=True)
    return moments.join(group_means(rows, groups))


def left_out(table: pd.DataFrame) -> str:
    """A note on the blocks that `block_mean` leaves out, if there are any."""
    steady = _steady(of_blocks(table))
    return "" if steady.all() else f"without {1 - steady.mean():.0%} that are at times undefined"


def adjacent(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of each layer with the next, under the later one's name."""
    following = table.groupby("pooling", sort=False)["layer_a"].transform(
        lambda names: names.map(dict(pairwise(by_depth(names.unique()))))
    )
    return table[table["layer_b"] == following].assign(layer=lambda rows: rows["layer_b"])


def over_seeds(table: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """The mean over seeds, in a band that holds every seed's value and interval."""
    bounded = table.assign(
        low=table["low"].fillna(table["value"]), high=table["high"].fillna(table["value"])
    )
    return bounded.groupby(by, sort=False).agg(
        {"value": "mean", "low": "min", "high": "max", "chance": "mean"}
    )
