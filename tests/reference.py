"""The definitions in plain float64, written for clarity and sharing no code with the product."""

from itertools import combinations

import numpy as np
from scipy.linalg import subspace_angles
from scipy.spatial.distance import cdist


def centre(x):
    x = np.asarray(x, np.float64)
    x = x - x.mean(0)
    return x - x.mean(0)


def alignment(k, m):
    h = np.eye(len(k)) - 1 / len(k)
    k, m = h @ k @ h, h @ m @ h
    return (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum())


def cka(x, y):
    x, y = centre(x), centre(y)
    return np.linalg.norm(x.T @ y) ** 2 / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))


def debiased_cka(x, y):
    def hsic(a, b):  # Song et al., 2012, equation 5
        k, m, n = a @ a.T, b @ b.T, len(a)
        np.fill_diagonal(k, 0)
        np.fill_diagonal(m, 0)
        return (k * m).sum() + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)

    x, y = centre(x), centre(y)
    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def leading(x, variance=0.99, most=50):
    u, s, _ = np.linalg.svd(centre(x), full_matrices=False)
    return u[:, : min(int((np.cumsum(s**2) / (s**2).sum() < variance).sum()) + 1, most)]


def svcca(x, y, variance=0.99, most=50):
    return np.cos(subspace_angles(leading(x, variance, most), leading(y, variance, most))).mean()


def radii(x):
    x = np.unique(np.asarray(x, np.float64), axis=0)
    return np.sort(cdist(x, x), axis=1)[:, 1:]


def twonn(x):
    r = radii(x)
    kept = int(0.9 * len(r))
    log_mu = np.log(np.sort(r[:, 1] / r[:, 0])[:kept])
    return np.linalg.lstsq(log_mu[:, None], -np.log(1 - np.arange(1, kept + 1) / len(r)))[0][0]


def token_covariance(tokens, center="features"):
    z = np.asarray(tokens, np.float64)
    z = z - z.mean(2 if center == "features" else 1, keepdims=True)
    return np.einsum("ntd,nsd->ts", z, z) / (len(z) * (z.shape[2] - 1))


def coupling(c):
    return 1 - np.abs(np.diag(c)).sum() / np.abs(c).sum()


def effective_rank(x):
    p = np.linalg.svd(centre(x), compute_uv=False) ** 2
    p = p[p > 1e-12 * p[0]] / p.sum()
    return np.exp(-(p * np.log(p)).sum())


def directions(vectors):
    """Every direction at right angles to a vector, and one just to each side of it."""
    normals = np.array([(-y, x) for x, y in vectors if x or y] + [(1, 0)], float)
    along = normals[:, ::-1] * (1, -1)
    return np.vstack(
        [sign * (normals + nudge * along) for sign in (1, -1) for nudge in (0, 1e-7, -1e-7)]
    )


def separability(points, members):
    heights = (directions(points)[:, None] * points).sum(axis=2)
    return ((heights > 0) == members).mean(axis=1).max()


def separability_with_intercept(points, members):
    heights = (directions([a - b for a, b in combinations(points, 2)])[:, None] * points).sum(
        axis=2
    )
    return max(
        members.mean(), ((heights[:, None, :] > heights[:, :, None]) == members).mean(axis=2).max()
    )
