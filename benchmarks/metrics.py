"""The metrics, called from Python, beside the fastest peers on equal threads."""

import numpy as np
import reference

import layerscope as ls
from benchmarks import peers
from benchmarks.layers import LARGE, LONG, MIXED, SMALL, WIDE, named, real, synthetic, ten_classes
from benchmarks.timing import cost, header, line, ratio
from layerscope.metrics.interface.catalog import METRICS

COLUMNS = "Layers", "Metric", "Layerscope", "Peer", "Ratio", "Error"
STORED = [
    name
    for name, metric in METRICS.items()
    if metric.kind in ("layers", "pairs") and set(metric.needs) <= {"samples"}
]


def versus(shape, metric, ours, peer, error, **options):
    mine, theirs = cost(ours, **options), cost(peer, **options)
    line(
        shape, metric, mine, theirs, ratio(theirs, mine), f"{error(mine.result, theirs.result):.0e}"
    )
    return mine


def largest_gap(a, b):
    return np.abs(a - b).max()


def all_three(shape, layers):
    xs = list(layers.values())
    long = len(xs[0]) > 5000
    budget = 60 if long else 3  # in a single call, the side that goes first pays for fresh memory
    # pytorch-cka computes the debiased estimator in float32, so the error is from float64.
    cka = versus(
        shape,
        "CKA",
        lambda: ls.cka_matrix(layers),
        lambda: (peers.feature_space_cka if long else peers.pytorch_cka)(xs),
        lambda ours, _: max(abs(ours.iloc[0, i] - reference.cka(xs[0], xs[i])) for i in (1, -1)),
        budget=budget,
    )
    if long:
        bare = cost(lambda: peers.bare_cka_products(xs), budget)
        line(shape, "CKA, beside its bare products", cka, bare, ratio(bare, cka), "")
    svcca = versus(
        shape,
        "SVCCA",
        lambda: peers.upper(ls.svcca_matrix(layers)),
        lambda: peers.svcca(xs),
        largest_gap,
    )
    few = xs[:1] if long else xs
    versus(
        shape,
        "TwoNN, one layer" if long else "TwoNN",
        lambda: np.array([ls.twonn(x) for x in few]),
        lambda: peers.twonn(few),
        lambda a, b: largest_gap(a / b, 1),
    )
    return cka, svcca


def paper():
    header(*COLUMNS)
    all_three("14 x 1,000 x 384, ViT-S", real()[0])
    tokens = np.random.default_rng(0).standard_normal((300, 197, 384), np.float32)
    versus(
        "300 x 197 x 384 tokens",
        "Token covariance",
        lambda: ls.token_covariance(tokens),
        lambda: reference.token_covariance(tokens),
        largest_gap,
    )


def shapes():
    header(*COLUMNS)
    for shape in (SMALL, MIXED, WIDE):
        all_three(named(shape), synthetic(shape))


def long():
    header(*COLUMNS)
    layers = synthetic(LONG)
    costs, tenth = all_three(named(LONG), layers), {name: x[:5000] for name, x in layers.items()}
    for measure, whole in zip((ls.cka_matrix, ls.svcca_matrix), costs, strict=True):
        part = cost(lambda: measure(tenth))
        print(f"\n{measure.__name__} of 5,000 samples: {part}. All take {ratio(whole, part)} that.")


def neighbours():
    """TwoNN of one layer, beside the faster of its two peers."""
    widths = 48, 384, 4096
    header("Samples", *(f"{width:,} features" for width in widths))
    for samples in (1000, 5000, 20_000, 50_000):
        cells = []
        for width in widths:
            xs = list(synthetic((samples, [width])).values())
            ours = cost(lambda: ls.twonn(xs[0]), 1)
            theirs = {
                "torchid": cost(lambda: peers.torchid_twonn(xs), 1),
                "scikit-dimension": cost(lambda: peers.twonn(xs), 1),
            }
            np.testing.assert_allclose(ours.result, theirs["scikit-dimension"].result, rtol=1e-5)
            name = min(theirs, key=lambda name: theirs[name].seconds)
            cells.append(f"{ours}: {ratio(theirs[name], ours)} {name}")
        line(f"{samples:,}", *cells)


def table_of(metric, layers, labels, intervals):
    return ls.measure(layers, metric, labels=labels, intervals=intervals)


def own_metric():
    """A user's function, beside the same calls of it in a plain loop."""

    def top_share(x):
        variances = np.linalg.eigvalsh(np.cov(x.T))
        return variances[-1] / variances.sum()

    header("Layers", "The function alone", "`measure`, values only", "With intervals and chance")
    for shape in (SMALL, LARGE):
        layers = synthetic(shape)
        bare = cost(lambda: [top_share(x) for x in layers.values()])
        ours = (cost(lambda: ls.measure(layers, top_share, intervals=on)) for on in (False, True))
        line(named(shape), bare, *(f"{each}: {ratio(each, bare)}" for each in ours))


def main_values(table):
    """In the order in which the peers give them."""
    rows = table[table["statistic"] == table["statistic"].iloc[0]]
    if "layer" in rows:
        return rows.drop_duplicates("layer")["value"].to_numpy()
    return rows[rows["layer_a"] < rows["layer_b"]]["value"].to_numpy()


def catalog():
    """Every other metric of stored activations, without intervals, which no peer gives."""
    header(*COLUMNS)
    for metric in (name for name in STORED if name not in ("cka", "svcca", "twonn")):
        for shape in (SMALL, LARGE):
            layers = synthetic(shape)

            def ours():
                return table_of(metric, layers, ten_classes(shape), False)

            if peer := getattr(peers, metric, None):
                versus(
                    named(shape),
                    f"`{metric}`",
                    ours,
                    lambda: peer(list(layers.values())),
                    lambda table, values: largest_gap(main_values(table) / values, 1),
                )
            else:
                line(named(shape), f"`{metric}`", cost(ours), "", "", "")
    rng = np.random.default_rng(0)
    for count in (10_000, 1_000_000):
        points, members = rng.standard_normal((count, 2)), rng.random(count) < 0.3
        line(
            f"{count:,} points", "S\\*", cost(lambda: ls.separability(points, members)), "", "", ""
        )
