"""Experiments on a model: is it causal, has it a class token, and may its samples share a batch?"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.network import Batching, Layer, Network, tapping
from layerscope.models.padding import ENCODER
from layerscope.models.trace import Trace, restored
from layerscope.models.trials import ALL_CHANGED, ONE_CHANGED, SAME, Trials

LONGEST_PADDING = 2048
"""The check of padding cuts a longer text to this many tokens."""


def tolerance(network: Network) -> float:
    """The relative change of a vector that rounding alone can cause."""
    return max(2e-4, 8 * torch.finfo(network.like.dtype).eps)


def _change(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The distance between each two tokens, relative to their length."""
    lengths = first.norm(dim=-1)
    floor = 1e-2 * lengths.median().cpu().item() + 1e-30
    return ((first - second).norm(dim=-1) / lengths.clamp(min=floor)).nan_to_num(0)


def _differing(
    pairs: Iterable[tuple[Layer, Any, Any]], limit: float, worst: bool = False
) -> Layer | None:
    """The first layer whose two values differ, on average or at their `worst` token.

    Values that were not kept are `None`.
    """
    for layer, first, second in pairs:
        if first is None or second is None:
            continue
        if first.shape != second.shape:
            return layer
        change = _change(first, second)
        if (change.max() if worst else change.mean()) > limit:
            return layer
    return None


def batching(network: Network, trials: Trials) -> Batching:
    """The largest batches in which a sample has the vectors that it has alone."""
    limit = tolerance(network)

    def against_alone(trace: Trace) -> Iterator[tuple[Layer, Any, Any]]:
        for layer in network.layers:
            own, other = (trials.tokens(layer.tap, [each]) for each in (trials.alone, trace))
            yield layer, own, None if other is None else other[SAME:]

    if trials.together and not _differing(against_alone(trials.together), 5 * limit):
        return "padded" if _ignores_padding(network, trials) else "equal sizes"
    name = type(network.model).__name__
    if layer := _differing(against_alone(trials.singly[SAME]), limit):
        raise InputError(
            f"{name} gives other values at {layer.name} each time that it runs on the same input, "
            "even in evaluation mode. Switch off what it does at random, such as masking patches "
            "or sampling, or choose `layers` before that."
        )
    if trials.together and _keeps_columns_apart(network, trials):
        raise InputError(
            f"{name} seems to take its samples along the second axis of its input, and they must "
            "be along the first. Wrap it in a module that transposes the input."
        )
    return "alone"


def _keeps_columns_apart(network: Network, trials: Trials) -> bool:
    """Whether a change in the first column of a batch reaches other rows, and no other column."""
    batch = trials.variations.take(range(trials.variations.size))
    batch.main[ALL_CHANGED, 0] = batch.main[SAME, 0]
    last, traces = network.layers[-1], (trials.together, trials.attempt(batch))
    before, after = (trials.tokens(last.tap, [trace]) if trace else None for trace in traces)
    if before is None or after is None or not 1 < last.tokens == batch.main.shape[1]:
        return False
    change = _change(before[SAME], after[SAME])
    return bool(change[1:].max() < 1e-2 * change[0])


def _ignores_padding(network: Network, trials: Trials) -> bool:
    """Compares a short copy of the sample with the whole sample, masked after that length."""
    masks, short = trials.example.masks, trials.smaller
    if not any(mask.name for mask in masks.values()):
        return True
    followers = [layer for layer in network.layers if layer.half in masks]
    if not short or not all(layer.aligned for layer in followers):
        return False
    batch = trials.example.cut(dict.fromkeys(masks, (LONGEST_PADDING,)) if network.text else {})
    for half, mask in batch.masks.items():
        size = short.batch.extents[0][half]
        if mask.name is None:
            batch = batch.cut({half: size})
        else:
            batch = batch.with_inputs({mask.name: mask.ending_at(batch.inputs[mask.name], size[0])})
    padded = trials.attempt(batch)

    def real(layer: Layer, trace: Any) -> torch.Tensor | None:
        tokens = trials.tokens(layer.tap, [trace])
        count = layer.added + short.batch.extents[0][layer.half][0]
        return tokens if tokens is None else tokens[:, :count]

    pairs = ((layer, real(layer, short), real(layer, padded)) for layer in followers)
    return padded is not None and not _differing(pairs, max(tolerance(network), 1e-3), worst=True)


def is_causal(network: Network, trials: Trials) -> bool:
    """Whether changing one token changes later tokens, and no earlier one."""
    layers = [layer for layer in network.blocks or network.layers if layer.half == ENCODER]
    if not (layers and all(layer.aligned for layer in layers) and trials.middle):
        return False
    length, limit = 2 * trials.middle + 1, tolerance(network)

    def verdict(values: Sequence[torch.Tensor | None]) -> bool | None:
        before = after = 0.0
        for layer, x in zip(layers, values, strict=True):
            if x is not None:
                change = _change(x[SAME], x[ONE_CHANGED])[layer.added :][:length]
                before = max(before, float(change[: trials.middle].mean()))
                # A text of two tokens has none after the changed one.
                later = change[trials.middle + (len(change) > 2) :]
                after = max(after, float(later.mean()))
        return before < min(5 * limit, 0.05) * after if max(before, after) > 1e-5 else None

    if (found := verdict([trials.tokens(layer.tap) for layer in layers])) is not None:
        return found
    with _without_zero_weights(network.body):
        traces = [trials.trace(trials.variations.take([row])) for row in range(3)]
    return bool(verdict([trials.tokens(layer.tap, traces) for layer in layers]))


def reads_first_token(network: Network, trials: Trials) -> bool | None:
    """Whether the one vector that the model returns for a text comes from its first token alone.

    `None` if it returns no such vector.
    """
    last = (network.blocks or network.layers)[-1]
    if not (_summaries(trials.alone.output) and last.aligned and last.tokens > 1):
        return None

    def disturbed(positions: slice) -> list[torch.Tensor]:
        def disturb(value: torch.Tensor) -> None:
            tokens = last.layout.as_tokens(value, 1)[:, positions]
            tokens.copy_(tokens.flip(2) + 1)

        with restored(network.body), tapping([(last.tap, disturb)]):
            return _summaries(network.call(trials.sample.take([0])))

    def changes(positions: slice, plain: list[torch.Tensor]) -> bool:
        pairs = zip(plain, disturbed(positions), strict=True)
        return any(float(_change(a.float(), b.float())) > tolerance(network) for a, b in pairs)

    plain = _summaries(trials.alone.output)
    if any(map(torch.count_nonzero, plain)):
        return not changes(slice(1, None), plain) and changes(slice(1), plain)
    with _without_zero_weights(network.body):
        plain = disturbed(slice(0))
        return not changes(slice(1, None), plain) and changes(slice(1), plain)


def _summaries(output: Any) -> list[torch.Tensor]:
    """The outputs that are one vector for the whole sample."""
    values = output.values() if isinstance(output, dict) else output
    values = [values] if isinstance(values, torch.Tensor) else values or ()
    vectors = (each for each in values if isinstance(each, torch.Tensor) and each.ndim == 2)
    return [each for each in vectors if len(each) == 1 and each.is_floating_point()]


@contextmanager
def _without_zero_weights(module: nn.Module) -> Iterator[None]:
    """Random values in place of weights that start at zero, which would hide what they connect.

    An untrained checkpoint is then read in the same way as the trained ones.
    """
    weights = (each for each in module.parameters() if not each.is_meta and each.numel())
    zeros = {each: each.data for each in weights if each.abs().max() < 1e-4}
    generator = torch.Generator().manual_seed(0)
    try:
        for each in zeros:
            each.data = torch.randn(each.shape, generator=generator).to(each) / 10
        yield
    finally:
        for each, data in zeros.items():
            each.data = data


def looks_padded(batch: Batch) -> bool:
    """Whether a sequence that has no mask ends in a long run of one value."""
    x = batch.main
    if any(mask.name for mask in batch.masks.values()) or x.ndim not in (2, 3):
        return False
    for axis in range(1, x.ndim):
        if x.shape[axis] >= (8 if batch.is_text else 32 if x.ndim == 3 else 1000):
            end = x.movedim(axis, 1)[:, min(-x.shape[axis] // 4, -4) :].flatten(1)
            if (end == end[:, :1]).all(1).any():
                return True
    return False
