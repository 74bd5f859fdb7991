"""Token covariance and coupling (TGO-II, sections 2.3 and 3)."""

import math

from layerscope.numerics.arrays import Array, double, namespace, single
from layerscope.numerics.parallel import side_by_side

CHUNK = 2**19
SHARES = 8


def token_covariance(tokens: Array, center: str) -> Array:
    """The mean over samples (N x T x D) of Z Z^T / (D - 1), for a sample's centred tokens Z."""
    xp, (count, size, width) = namespace(tokens), tokens.shape
    axis, step = 2 if center == "features" else 0, max(1, CHUNK // (size * width))
    scale = max(abs(float(tokens[0].max())), abs(float(tokens[0].min()))) or 1.0
    scale = 1.0 if 1e-9 < scale < 1e9 else scale  # squares must stay within float32's range

    def summed(start: int) -> Array:
        part = tokens[start : start + step].swapaxes(0, 1)
        # With samples side by side, one product sums over them and over the features.
        z = xp.empty(part.shape, dtype=part.dtype, device=part.device)
        xp.subtract(part, part[:, :, :1] if axis else part[:1], out=z)  # exact, whatever the offset
        z -= z.mean(axis=axis, keepdims=True)
        z = single(z if scale == 1 else z / scale).reshape(size, -1)
        return double(z @ z.T)

    def share(first: int) -> Array:
        return sum(map(summed, range(first * step, count, SHARES * step)))

    return sum(side_by_side(share, range(SHARES), tokens[:step])) * scale**2 / (count * (width - 1))


def coupling(covariance: Array) -> Array:
    """Off-diagonal over total absolute mass, of one T x T matrix or of a stack of them."""
    mass = abs(covariance)
    return 1 - namespace(mass).einsum("...tt->...", mass) / mass.sum(axis=(-2, -1))


def expected_magnitude(mean: Array, deviation: Array) -> Array:
    """E|x| for normal x. Takes torch tensors, which have an error function."""
    ratio = mean.abs() / (deviation * math.sqrt(2)).clamp_min(1e-300)
    return deviation * math.sqrt(2 / math.pi) * (-ratio * ratio).exp() + mean.abs() * ratio.erf()
