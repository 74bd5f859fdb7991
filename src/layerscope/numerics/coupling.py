"""The covariance between token positions, and its coupling (TGO-II, sections 2.3 and 3).

Tokens are taken relative to a pilot, a typical sample, before any product. Products run in float32
and are summed in float64, and the means are put back in float64 at the end.
"""

import math
from dataclasses import dataclass

from layerscope.numerics.arrays import Array, double, is_on_cpu_torch, namespace, single
from layerscope.numerics.parallel import side_by_side

CHUNK = 2**20
SHARES = 8


@dataclass
class TokenSums:
    """Sums over samples (T x D each) of their difference from the pilot, or stacks of such sums."""

    tokens: Array
    """T x D."""
    products: Array
    """T x T, of the tokens without their own means. Only the lower triangle is complete."""
    offsets: Array
    """T x T, of those means."""

    @classmethod
    def empty(cls, pilot: Array) -> TokenSums:
        xp, (size, width) = namespace(pilot), pilot.shape
        shapes = (size, width), (size, size), (size, size)
        return cls(*(xp.zeros(shape, dtype=xp.float64, device=pilot.device) for shape in shapes))

    def add(self, y: Array) -> None:
        """Add the samples that `from_pilot` gave. Each token of `y` is centred in place."""
        (size, count, width), xp = y.shape, namespace(y)
        self.tokens += y.sum(axis=1)
        ones = xp.ones(width, dtype=y.dtype, device=y.device)  # four times as fast as `mean`
        means = (y.reshape(-1, width) @ ones).reshape(size, count) / width
        y -= means[..., None]
        add_square(self.products, y.reshape(size, -1))
        self.offsets += width * means @ means.T


def from_pilot(tokens: Array, pilot: Array) -> Array:
    """N x T x D tokens as T x N x D differences, so that one product sums over N and D."""
    xp, by_position = namespace(pilot), tokens.swapaxes(0, 1)
    y = xp.empty(by_position.shape, dtype=pilot.dtype, device=pilot.device)
    return xp.subtract(by_position, pilot[:, None], out=y)


def add_square(total: Array, x: Array) -> None:
    """Add at least the lower triangle of x x^T, which `mirrored` completes.

    NumPy saves half the work by itself. For torch on a CPU, going block by block saves 40%.
    """
    if not is_on_cpu_torch(x) or len(x) < 128:
        total += x @ x.T
        return
    step = -(-len(x) // 96) * 16
    for start in range(0, len(x), step):
        total[start:, start : start + step] += x[start:] @ x[start : start + step].T


def mirrored(lower: Array) -> Array:
    xp = namespace(lower)
    return xp.tril(lower) + xp.tril(lower, -1).mT


def covariance_parts(pilot: Array, means: TokenSums, center: str) -> tuple[Array, Array]:
    """The centred mean sample, and the scatter around it before tokens are centred on their mean.

    `means` are the sums over their count. With M and S the two results, the mean of Z Z^T over the
    samples' centred tokens Z is M M^T + `centred_scatter`(S).
    """
    shift, axis = means.tokens, -1 if center == "features" else -2
    mean = pilot + shift
    if center == "features":
        level = shift - shift.mean(axis=-1, keepdims=True)
        scatter = mirrored(means.products) - level @ level.mT
    else:
        scatter = mirrored(means.products) + means.offsets - shift @ shift.mT
    return mean - mean.mean(axis=axis, keepdims=True), scatter


def centred_scatter(scatter: Array, center: str) -> Array:
    if center == "features":
        return scatter
    rows = scatter - scatter.mean(axis=-1, keepdims=True)
    return rows - rows.mean(axis=-2, keepdims=True)


def token_covariance(tokens: Array, center: str) -> Array:
    """The mean over samples (N x T x D) of Z Z^T / (D - 1), for a sample's centred tokens Z."""
    (count, size, width), pilot = tokens.shape, tokens[0]
    step, scale = max(1, CHUNK // (size * width)), float(abs(pilot).max()) or 1.0
    scale = 1.0 if 1e-9 < scale < 1e9 else scale  # squares must stay within float32's range

    def share(first: int) -> TokenSums:
        sums = TokenSums.empty(pilot)
        for start in range(first * step, count, SHARES * step):
            y = from_pilot(tokens[start : start + step], pilot)
            sums.add(single(y if scale == 1 else y / scale))
        return sums

    def finish(shares: list[TokenSums]) -> Array:
        means = (sum(vars(each)[name] for each in shares) / count for name in vars(shares[0]))
        mean, scatter = covariance_parts(double(pilot) / scale, TokenSums(*means), center)
        return (mean @ mean.T + centred_scatter(scatter, center)) * scale**2 / (width - 1)

    # The last small products stay on one thread too, since BLAS's own would spin on after them.
    shares = side_by_side(share, range(min(SHARES, -(-count // step))), tokens[:step])
    return side_by_side(finish, [shares], tokens[:step])[0]


def coupling(covariance: Array) -> Array:
    """Off-diagonal over total absolute mass, of one T x T matrix or of a stack of them."""
    mass = abs(covariance)
    return 1 - namespace(mass).einsum("...tt->...", mass) / mass.sum(axis=(-2, -1))


def expected_magnitude(mean: Array, deviation: Array) -> Array:
    """E|x| for normal x. Takes torch tensors, which have an error function."""
    ratio = mean.abs() / (deviation * math.sqrt(2)).clamp_min(1e-300)
    return deviation * math.sqrt(2 / math.pi) * (-ratio * ratio).exp() + mean.abs() * ratio.erf()
