"""The interval of the cosine between two centred kernels, for every two layers at once."""

from collections.abc import Sequence

import numpy as np

from layerscope.numerics.arrays import Array, double, host, namespace
from layerscope.numerics.intervals import Margin, fisher_z, from_influence, triangle_places
from layerscope.numerics.kernels import STRIP_ROWS, cosines, row_products

MOMENT_COLUMNS = 2048


class KernelJackknife:
    """Sums along rows of the kernels, which give their cosines with any one sample left out."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._rows: list[np.ndarray] = []
        self._sums: list[np.ndarray] = []
        self._diagonals: list[np.ndarray] = []
        self._fourth_moments: list[np.ndarray] = []

    def add(self, rows: np.ndarray, strip: Array) -> None:
        """Take these rows of every kernel: layers x rows x columns. Their diagonal is zeroed."""
        own = slice(None), list(range(len(rows))), rows.tolist()
        self._rows.append(rows)
        self._sums.append(row_products(strip, strip))
        self._diagonals.append(host(double(strip[own])).T)
        strip[own] = 0
        if not self._fourth_moments:  # a part of one strip holds pairs enough for these means
            pairs = double(strip[:, :, :: -(-self.count // MOMENT_COLUMNS)])
            squares, weight = pairs * pairs, self.count / pairs.shape[2]
            self._fourth_moments = [
                weight * row_products(*ab).mean(axis=0)
                for ab in ((squares, squares), (squares * pairs, pairs))
            ]

    @property
    def products(self) -> np.ndarray:
        """tr(K_l K_m), once every row has been added."""
        return np.sum([each.sum(axis=0) for each in self._sums], axis=0)

    def margin(self, products: np.ndarray, weights: np.ndarray | None = None) -> Margin:
        """If only some rows were added, `weights` says how many samples each stands for."""
        sums, diagonal = np.concatenate(self._sums), np.concatenate(self._diagonals)
        order = np.argsort(np.concatenate(self._rows))
        sums, diagonal = sums[order], diagonal[order]
        weights = np.ones(len(order)) if weights is None else weights[order]
        a, b = np.triu_indices(len(products))
        recentring = self.count / (self.count - 1)
        without = products[a, b] - 2 * recentring * sums[:, a, b]
        without += recentring**2 * diagonal[:, a] * diagonal[:, b]
        lengths = np.sqrt(without[:, a == b].clip(1e-12 * np.diag(products)))
        cosine, without = cosines(products)[a, b], without / (lengths[:, a] * lengths[:, b])

        def variance(values: np.ndarray) -> np.ndarray:
            return weights @ (values - weights @ values / self.count) ** 2

        twice = self._counted_twice(products)[a, b] / variance(without).clip(1e-300)
        influence = -fisher_z(without)
        margin = from_influence(influence, variance(influence) * (1 - twice.clip(0, 0.5)), weights)
        return margin.of_fisher_z(cosine).at(triangle_places(len(products)))

    def _counted_twice(self, products: np.ndarray) -> np.ndarray:
        """The variance that belongs to single pairs of samples, which dominates when similarity
        is weak. The jackknife counts it for both samples (Efron and Stein, 1981).

        For unit kernels k and l with cosine c, a pair's error is h = k l - c (k^2 + l^2) / 2.
        """
        cosine, energy = cosines(products), np.diag(products)
        scale = np.sqrt(np.outer(energy, energy))
        k2l2 = self._fourth_moments[0] / scale**2
        k3l, k4 = self._fourth_moments[1] / (scale * energy[:, None]), np.diag(k2l2)
        h2 = k2l2 - cosine * (k3l + k3l.T) + cosine**2 / 4 * (k4[:, None] + 2 * k2l2 + k4)
        return 2 * self.count * h2.clip(0)


def dense_products(kernels: Sequence[Array]) -> tuple[np.ndarray, Margin]:
    """The products of centred kernels that are held whole, and the margin of their cosines."""
    count, stack = len(kernels[0]), namespace(kernels[0]).stack
    jackknife = KernelJackknife(count)
    for rows in np.array_split(np.arange(count), -(-count // STRIP_ROWS)):
        jackknife.add(rows, stack([k[rows[0] : rows[-1] + 1] for k in kernels]))
    return jackknife.products, jackknife.margin(jackknife.products)
