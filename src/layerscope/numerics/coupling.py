"""Token covariance and coupling (TGO-II, sections 2.3 and 3)."""

import math

from layerscope.numerics.arrays import Array, double, namespace

CHUNK = 2**21


def token_covariance(tokens: Array, center: str) -> Array:
    """The mean over samples (N x T x D) of Z Z^T / (D - 1), for a sample's centred tokens Z."""
    xp, (count, size, width) = namespace(tokens), tokens.shape
    axis, step = 2 if center == "features" else 0, max(1, CHUNK // (size * width))
    scale = max(abs(float(tokens[0].max())), abs(float(tokens[0].min()))) or 1.0
    total = xp.zeros((size, size), dtype=xp.float64, device=tokens.device)
    for start in range(0, count, step):
        part = tokens[start : start + step].swapaxes(0, 1)
        # With samples side by side, one product sums over them and over the features.
        z = xp.empty(part.shape, dtype=part.dtype, device=part.device)
        xp.subtract(part, part.mean(axis=axis, keepdims=True), out=z)
        z -= z.mean(axis=axis, keepdims=True)  # the first mean was rounded
        z = xp.asarray(
            z.reshape(size, -1) if 1e-9 < scale < 1e9 else z.reshape(size, -1) / scale,
            dtype=xp.float32,
        )
        total += double(z @ z.T)
    return total * (1 if 1e-9 < scale < 1e9 else scale**2) / (count * (width - 1))


def coupling(covariance: Array) -> Array:
    """Off-diagonal over total absolute mass, of one T x T matrix or of a stack of them."""
    mass = abs(covariance)
    return 1 - namespace(mass).einsum("...tt->...", mass) / mass.sum(axis=(-2, -1))


def expected_magnitude(mean: Array, deviation: Array) -> Array:
    """E|x| for normal x. Takes torch tensors, which have an error function."""
    ratio = mean.abs() / (deviation * math.sqrt(2)).clamp_min(1e-300)
    return deviation * math.sqrt(2 / math.pi) * (-ratio * ratio).exp() + mean.abs() * ratio.erf()
