"""`answer`: what some tables say about the four usual questions."""

from collections.abc import Mapping

import pandas as pd

from layerscope.errors import InputError
from layerscope.reporting.answers.table import answers
from layerscope.reporting.summaries import why_undefined
from layerscope.storage.tables import require_one_run, with_texts


def answer(*tables: pd.DataFrame | Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Answer the questions that these tables bear on, as the workflow does in ``answers.csv``.

    - ``best_layer``, from `probe` or `semantic`: which layer should embeddings come from?
    - ``prune_1``, ``prune_2`` and so on, from `pruning`: which blocks cost least to remove?
    - ``collapse``, from `spectrum` on a series: did a layer collapse in training?
    - ``most_changed``, from `stability`, or `cka` with `other`: which layer changed most?

    Parameters
    ----------
    tables : DataFrame
        One or more tables of a run from `measure`, or all that `load` returns.

    Returns
    -------
    DataFrame
        One row per `question`, with the `answer`, the others that it `ties` with, a `value` with
        its 95% interval from `low` to `high`, and a `detail` in words.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(2, size=300)
    >>> signals = {"block_01": 0.2, "block_02": 1.5, "block_03": 0.4}
    >>> layers = {k: rng.normal(s * labels[:, None], size=(300, 4)) for k, s in signals.items()}
    >>> ls.answer(ls.measure(layers, "probe", labels=labels))[["question", "answer"]]
         question    answer
    0  best_layer  block_02
    """
    given = [t for each in tables for t in (each.values() if isinstance(each, Mapping) else [each])]
    if not all(isinstance(table, pd.DataFrame) for table in given):
        raise InputError("`answer` takes tables from `measure`, or what `load` returns.")
    given = [with_texts(table) for table in given if "statistic" in table]
    for table in given:
        require_one_run(table)
    if (found := answers(given)).empty:
        for table in (each for each in given if each["value"].isna().all()):
            raise InputError(f"there is no answer, since {why_undefined(table)}.")
        raise InputError(
            "these tables answer no question. Measure `probe` with labels, `pruning`, `spectrum` "
            "or `stability` on a series, or `cka` with an `other` model that has the same layers."
        )
    return found
