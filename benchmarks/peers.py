"""What users would run instead. Each takes a list of layers, and gives a value for each layer or
for each pair in the upper triangle. Work that belongs to one layer is done once."""

from itertools import combinations

import numpy as np
import reference
import skdim
import torch
from cka import cka_from_features
from scipy import linalg, optimize, stats
from scipy.spatial.distance import pdist
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import euclidean_distances
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import KernelCenterer, scale
from torchid.estimators import TwoNN

from layerscope.metrics.probe import folds
from layerscope.numerics.arrays import subset


def upper(matrix):
    return np.asarray(matrix)[np.triu_indices(len(matrix), 1)]


def pairwise(function, items):
    return np.array([function(a, b) for a, b in combinations(items, 2)])


def pytorch_cka(layers):
    tensors = [torch.from_numpy(x) for x in layers]
    return upper(cka_from_features(tensors, tensors))


def feature_space_cka(layers):
    """Kornblith's function of two layers, where pytorch-cka's N x N matrices do not fit.

    It alone among the peers repeats a layer's own work: the product with itself.
    """

    def of_pair(x, y):
        return np.linalg.norm(x.T @ y) ** 2 / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))

    return pairwise(of_pair, [x - x.mean(0) for x in layers])


def bare_cka_products(layers):
    """The same formula with nothing repeated."""
    centred = (x - x.mean(0) for x in layers)
    units = [x / np.linalg.norm(x.T @ x) ** 0.5 for x in centred]
    return pairwise(lambda x, y: np.linalg.norm(x.T @ y) ** 2, units)


def leading(x):
    u, s, _ = np.linalg.svd(x - x.mean(0, dtype=np.float64), full_matrices=False)
    return u[:, : min(np.searchsorted(np.cumsum(s**2) / (s**2).sum(), 0.99) + 1, 50)].copy()


def svcca(layers):
    return pairwise(lambda a, b: np.cos(linalg.subspace_angles(a, b)).mean(), map(leading, layers))


def pwcca(layers):
    def weighted(first, second):
        u, rho, _ = np.linalg.svd(first[0].T @ second[0], full_matrices=False)
        weights = np.abs(u.T @ first[1]).sum(1)
        return weights @ rho / weights.sum()

    bases = list(map(leading, layers))
    spaces = [(q, q.T @ reference.centre(x)) for q, x in zip(bases, layers, strict=True)]
    pairwise(weighted, spaces[::-1])  # the measure is not symmetric
    return pairwise(weighted, spaces)


def twonn(layers):
    return np.array([skdim.id.TwoNN().fit(x).dimension_ for x in layers])


def torchid_twonn(layers):
    return np.array([float(TwoNN().fit(torch.from_numpy(x)).dimension_) for x in layers])


def dimension_scale(layers):
    for size in (len(layers[0]) >> i for i in range(1, 20) if len(layers[0]) >> i >= 25):
        for part in range(min(len(layers[0]) // size, 16)):
            twonn([x[part * size : (part + 1) * size] for x in layers])
    return twonn(layers)


def neighbours(x, count):
    return NearestNeighbors(n_neighbors=count).fit(x).kneighbors()


def mle(layers):
    fits = (skdim.id.MLE().fit(x, precomputed_knn_arrays=neighbours(x, 10)) for x in layers)
    return np.array([fit.dimension_ for fit in fits])


def gride(layers):
    def fit(x):
        radii = neighbours(x, 8)[0].astype(float)
        mu = radii[:, 7] / radii[:, 3]
        return optimize.minimize_scalar(
            lambda d: -np.log(d * (mu**d - 1) ** 3 / mu ** (7 * d + 1)).sum(), bounds=(1, 100)
        ).x

    return np.array(list(map(fit, layers)))


def mutual_knn(layers):
    return pairwise(
        lambda a, b: (a[:, :, None] == b[:, None, :]).any(2).mean(),
        [neighbours(x, 10)[1] for x in layers],
    )


def rbf_cka(layers):
    def kernel(x):
        squares = euclidean_distances(subset(x, 2000).astype(float), squared=True)
        return KernelCenterer().fit_transform(np.exp(-squares / (2 * np.median(squares)))).ravel()

    return upper(np.corrcoef(list(map(kernel, layers))))


def rsa(layers):
    distances = [pdist(subset(x, 2000), "correlation") for x in layers]
    return upper(stats.spearmanr(distances, axis=1).statistic)


def procrustes(layers):
    units = [y / linalg.norm(y) for y in map(reference.centre, layers)]
    return np.arccos(pairwise(lambda x, y: linalg.svdvals(x.T @ y).sum(), units))


def spectrum(layers):
    return np.array(list(map(reference.effective_rank, layers)))


def participation_ratio(layers):
    def of(x):
        squares = linalg.svdvals(x) ** 2
        return squares.sum() ** 2 / (squares**2).sum()

    return np.array([(of(x.astype(float)), of(reference.centre(x)))[1] for x in layers])


def probe(layers):
    classes = np.arange(len(layers[0])) % 10
    ridge, split = RidgeClassifier(alpha=0.1 * len(classes)), PredefinedSplit(folds(classes))
    return np.array(
        [cross_val_score(ridge, scale(x.astype(float)), classes, cv=split).mean() for x in layers]
    )
