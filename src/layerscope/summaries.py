"""Selections and averages of table rows that figures and findings share."""

from itertools import pairwise

import pandas as pd

from layerscope.errors import CONSTANT, OUTSIZED
from layerscope.layers import blocks

NUMBERS = ["value", "low", "high", "chance"]


def of(table: pd.DataFrame, statistic: str) -> pd.DataFrame:
    return table[table["statistic"] == statistic]


def at_last(table: pd.DataFrame) -> pd.DataFrame:
    numbers = table["checkpoint"]
    return table if numbers.isna().all() else table[numbers == numbers.max()]


def first_seed(table: pd.DataFrame) -> pd.DataFrame:
    """For what does not correspond between seeds, such as heads and the axes of a projection."""
    return table[table["seed"] == table["seed"].iloc[0]]


def gaps(name: str, table: pd.DataFrame) -> list[str]:
    """Why values are missing, unless it is only that a layer is constant, as `pos_embed` is."""
    notes = table["note"][table["value"].isna()]
    notes = notes[~notes.str.endswith(CONSTANT) & (notes != OUTSIZED)]
    count = f"{len(notes):,} of {len(table):,}"
    return [f"{name}: {count} values are undefined; {notes.mode()[0]}."] if len(notes) else []


def layers_of(table: pd.DataFrame) -> list[str]:
    names = table["layer" if "layer" in table else "layer_a"]
    return [name for name in names.unique() if name]


def of_blocks(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of blocks, or of pairs of different blocks."""
    names = blocks(layers_of(table))
    if "layer" in table:
        return table[table["layer"].isin(names)]
    a, b = table["layer_a"], table["layer_b"]
    return table[a.isin(names) & b.isin(names) & (a != b)]


def block_mean(table: pd.DataFrame) -> pd.DataFrame:
    """The mean over blocks. Averaging the bounds assumes the worst: that their errors all agree."""
    keys = ["seed", "checkpoint", "unit", "pooling"]
    return of_blocks(table).groupby(keys, dropna=False, sort=False)[NUMBERS].mean().reset_index()


def adjacent(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of each layer with the next, under the later one's name."""
    names = layers_of(table)
    following = table["layer_a"].map(dict(pairwise(names)))
    return table[table["layer_b"] == following].assign(layer=lambda rows: rows["layer_b"])


def over_seeds(table: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """The mean over seeds, in a band that holds every seed's value and interval."""
    bounded = table.assign(
        low=table["low"].fillna(table["value"]), high=table["high"].fillna(table["value"])
    )
    return bounded.groupby(by, sort=False).agg(
        {"value": "mean", "low": "min", "high": "max", "chance": "mean"}
    )
