"""`measure`: any metric's table, from arrays or from a model, without the workflow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import pandas as pd
from array_api_compat import is_torch_array

from layerscope.api import arrays
from layerscope.api.precision import at_full_precision
from layerscope.api.rows import Match
from layerscope.errors import InputError, unknown
from layerscope.metrics.interface.catalog import METRICS
from layerscope.metrics.interface.declaration import MetricSettings
from layerscope.metrics.interface.running import Keys, Measurement
from layerscope.metrics.interface.view import Row
from layerscope.numerics.intervals import joined
from layerscope.settings.base import checked
from layerscope.storage.activations import Activations
from layerscope.storage.series import choose
from layerscope.storage.tables import tidy

MODEL_OPTIONS = (
    "batches",
    "data",
    "tokenizer",
    "pooling",
    "classes",
    "layers",
    "samples",
    "token_samples",
)


@at_full_precision
def measure(
    source: Any,
    metric: str | Callable[..., Any],
    *,
    labels: Iterable[Any] | None = None,
    other: Any = None,
    match: Match = "identity",
    intervals: bool = True,
    unit: str = "step",
    cyclic: bool = False,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> pd.DataFrame:
    """Compute a metric, with a 95% interval and a chance level for each value.

    The result has the rows and columns of the table that the workflow writes for that metric.

    Parameters
    ----------
    source : array, dict of arrays, model, or a series of these
        One N x D array, or ``{layer name: N x D}`` as `capture` returns. Arrays may be NumPy, torch
        or pandas. `token_covariance` takes N x T x D arrays. A PyTorch model is run on `batches`
        or `data`. A series of checkpoints is ``{number: layers}``, ``{number: model}``, or a list
        of those.
    metric : str or function
        A name from `list_metrics`, or your own function. ``f(x)`` is called for each layer,
        ``f(x, y)`` for each pair of layers, and ``f(x, labels)`` for each layer with the
        labels as an array. It must return one number.
    labels : sequence, optional
        The label of each row of the arrays. By default, those that `capture` found in the batches.
    other : array or dict of arrays, optional
        For a metric of pairs: compare each layer of `source` with each of these.
    match : {"identity", "row"}
        How rows are paired. By default they are matched by the input that they came from, where
        that is known. ``"row"`` pairs them by position.
    intervals : bool
        Set it to False to skip the intervals and chance levels that cost extra time.
    unit : {"step", "epoch"}
        Whether the checkpoint numbers of a series are steps or epochs.
    cyclic : bool
        For `order` on arrays: whether the order is cyclic, as that of the weekdays is.
    settings : dict, optional
        The metric's settings. Use this when a setting has the same name as a parameter of
        `measure`, such as the `batches` of `optimization`.
    **keywords
        The metric's settings, as in a config. If `source` is a model, also:

        - `batches`: its inputs, as for `capture`. No pass takes more samples than these batches
          hold, so small ones save memory, but are slow.
        - `samples`, `pooling`, `layers` and `token_samples`: as for `Recorder`. The metrics of
          kind ``model`` take only `samples` and `layers`.
        - `data` and `tokenizer`: a task or concepts in place of `batches`, such as
          ``data={"task": "modular"}``.
        - `classes`: the label that each output of the model's head stands for. Without it,
          `redundancy` and `optimization` fit a new head on samples that they do not measure.

    Returns
    -------
    DataFrame
        One row per value, with `layer` (or `layer_a` and `layer_b`), `statistic`, `value`, the
        interval from `low` to `high`, and `chance`. An undefined value is NaN, and `note` says why.

    Raises
    ------
    ValueError
        If an input or a setting is not valid, or the rows of two arrays cannot be paired.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> layers = {"flat": rng.normal(size=(500, 3)) @ rng.normal(size=(3, 20))}
    >>> ls.measure(layers, "twonn")[["layer", "value", "low", "high", "chance"]].round(1)
      layer  value  low  high  chance
    0  flat    3.1  2.7   3.5    14.3

    A function of your own gets an interval and a chance level too.

    >>> def top_share(x):
    ...     variances = np.linalg.svd(x - x.mean(axis=0), compute_uv=False) ** 2
    ...     return variances[0] / variances.sum()
    >>> row = ls.measure(layers, top_share).iloc[0]
    >>> bool(row["chance"] < row["low"] < row["value"] < row["high"])
    True
    """
    series = _as_series(
        source, is_of_series=getattr(METRICS.get(str(metric)), "kind", "") == "series"
    )
    is_model = hasattr(next(iter(series.values())), "named_modules")
    options = {name: keywords[name] for name in MODEL_OPTIONS if is_model and name in keywords}
    given = _own_settings(metric, keywords, options) | dict(settings or {})
    measurement, wanted = measurement_of(metric, given, intervals, series)
    kind, name = measurement.metric.kind, measurement.metric.name
    if unit not in ("step", "epoch"):
        raise unknown("unit", unit, ["step", "epoch"])
    keys = {n: {"seed": 0, "checkpoint": n, "unit": None if n is None else unit} for n in series}
    numbers = choose(list(series), wanted, name)
    if kind == "series" and None in series:
        raise InputError(f"`{name}` compares checkpoints. Give a series, as {{number: layers}}.")
    if other is not None and (kind != "pairs" or is_model or len(series) > 1):
        raise InputError(
            "`other` needs a metric of pairs, and one checkpoint's arrays on each side. To compare "
            "two models, `capture` each of them first."
        )
    if callable(metric) and labels is not None and "labels" not in measurement.metric.checks:
        raise InputError(
            f"`labels` reach `{name}` only if it has an argument that is called `labels`."
        )
    if is_model:
        from layerscope.api import models

        if labels is not None:
            raise InputError("with a model, give the labels in its batches, as (inputs, labels).")
        rows = models.rows(measurement, series, {n: keys[n] for n in numbers}, **options)
    elif kind == "model":
        raise InputError(f"`{name}` runs the model: use measure(model, {name!r}, batches=...).")
    else:
        sides = {"" if n is None else f" at {unit} {n}": each for n, each in series.items()}
        sides |= {} if other is None else {" of `other`": other}
        found, pairing = arrays.as_activations(sides, measurement.metric, labels, match, cyclic)
        if other is None:
            chosen = (
                (keys[n], each) for n, each in zip(series, found, strict=True) if n in numbers
            )
            rows = list(_of_series(measurement, list(chosen), pairing))
        else:
            rows = [
                {"seed": 0, "seed_b": 0} | row
                for row in measurement.between(found[0], found[1], pairing)
            ]
    if not rows:
        needs = "a task as `data`" if name == "controls" else "the tokens of images"
        raise InputError(f"the metric `{name}` does not apply: it needs a model and {needs}.")
    return tidy(rows)


def list_metrics() -> pd.DataFrame:
    """List the built-in metrics, with the question that each answers.

    Returns
    -------
    DataFrame
        One row per metric, with its `kind`, its `question`, its `settings` with their defaults,
        the names of its `figures`, and the `module` whose `help` gives the definition.

    Examples
    --------
    >>> import layerscope as ls
    >>> ls.list_metrics().loc["twonn", "question"]
    'How many degrees of freedom does a layer really use?'
    """
    rows = {
        name: {
            "kind": metric.kind,
            "question": " ".join(str(import_module(metric.module).__doc__).split("?")[0].split())
            + "?",
            "settings": metric.settings().arguments,
            "figures": [figure.name for figure in metric.figures],
            "module": metric.module,
        }
        for name, metric in METRICS.items()
        if metric.kind != "training"
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def _as_series(source: Any, is_of_series: bool) -> dict[Any, Any]:
    """Each checkpoint by its number, which is `None` for a lone one.

    Several arrays are the layers of one checkpoint, unless the metric is one of a series.
    """

    def is_checkpoint(item: Any) -> bool:
        is_array = is_of_series and hasattr(item, "shape")
        return is_array or isinstance(item, Mapping) or hasattr(item, "named_modules")

    items = dict(enumerate(source)) if isinstance(source, list | tuple) else source
    if not (isinstance(items, Mapping) and items and all(map(is_checkpoint, items.values()))):
        is_list = items is not source and all(getattr(x, "ndim", 0) > 1 for x in source)
        return {None: items if is_list else source}
    if not all(hasattr(number, "__index__") for number in items):
        if all(hasattr(item, "shape") for item in items.values()):
            return {None: source}
        raise InputError(
            "the keys of a series must be the checkpoints' numbers, such as 0 and 100."
        )
    return {int(number): items[number] for number in sorted(items)}


def _own_settings(metric: Any, keywords: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`layers` and `samples` are options of a model, and also settings of some metrics."""
    fields = (
        METRICS[metric].settings.model_fields
        if isinstance(metric, str) and metric in METRICS
        else {}
    )
    shared = {"layers", "samples"}.intersection(fields)
    return {name: value for name, value in keywords.items() if name not in options.keys() - shared}


def measurement_of(
    metric: Any, given: dict[str, Any], intervals: bool, series: dict[Any, Any]
) -> tuple[Measurement, Any]:
    """The metric with its settings, and the checkpoints that it is asked for."""
    if callable(metric):
        wanted = checked(
            MetricSettings, {"checkpoints": given.pop("checkpoints", "all")}
        ).checkpoints
        name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
        first = next(iter(series.values()))
        sample = next(iter(first.values()), None) if isinstance(first, Mapping) else first
        convert = {"convert": sample.new_tensor} if is_torch_array(sample) else {}
        name = name if name.isidentifier() else "value"
        return Measurement.of_function(metric, name, given, intervals=intervals, **convert), wanted
    if not isinstance(metric, str):
        raise InputError("`metric` is one name or one function. Call `measure` once for each.")
    if metric not in METRICS or METRICS[metric].kind == "training":
        raise unknown("metric", metric, (name for name in METRICS if name != "training"))
    chosen = checked(METRICS[metric].settings, given, metric)
    module = METRICS[metric].module
    return Measurement.built_in(module, chosen.arguments, intervals=intervals), chosen.checkpoints


def _of_series(
    measurement: Measurement, series: list[tuple[Keys, Activations]], pairing: str
) -> Iterator[Row]:
    for row in measurement.of_series(series):
        yield row | {"note": joined(pairing, row["note"])}
