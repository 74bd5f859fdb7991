"""Which positions of a model's inputs are real, and cutting the padding off.

An encoder-decoder has two sequences, each with its own mask. They are called its halves.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

type Inputs = dict[str, torch.Tensor]
"""A model's arguments by name. A tensor that came without a name is under the empty one."""
ENCODER, DECODER = "encoder", "decoder"
"""The halves. All inputs of a model that has only one count as the encoder's."""
MAIN_INPUTS = "input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features"
STANDARD_MASK = r"(decoder_)?attention_mask|pixel_mask"
OTHER_MASK = r"(src_|tgt_)?((key_)?pad(ding)?_|attn_)?mask"
LENGTHS = r"(src_|tgt_|seq_|input_|x_)?len(s|gths?)"


@dataclass(frozen=True)
class Mask:
    real: torch.Tensor
    """Booleans: batch x positions, or batch x height x width."""
    name: str | None = None
    """The argument that it came from. Token ids that have no mask are all real."""
    padding_value: float = 0

    def ending_at(self, argument: torch.Tensor, length: int) -> torch.Tensor:
        """That argument, changed to say that every position from `length` on is padding."""
        if argument.ndim == 1:
            return argument.clamp(max=length)
        changed = argument.reshape(self.real.shape).clone()
        changed[:, length:] = self.padding_value
        return changed.reshape(argument.shape)

    @property
    def extents(self) -> list[tuple[int, ...]]:
        """Each sample's size along each axis, up to its last real position."""
        sizes = []
        for axis in range(1, self.real.ndim):
            used = self.real.movedim(axis, 1).reshape(len(self.real), self.real.shape[axis], -1)
            sizes.append((used.shape[1] - used.any(2).flip(1).byte().argmax(1)).tolist())
        return list(zip(*sizes, strict=True))


def half_of(name: str) -> str:
    return DECODER if name.startswith(("decoder_", "tgt")) else ENCODER


def main_input(inputs: Inputs, half: str = ENCODER) -> str | None:
    """The name of the argument that holds this half's samples."""
    names = [name for name in inputs if half_of(name) == half and not name.endswith("mask")]
    known = (name for name in MAIN_INPUTS if name in names or f"decoder_{name}" in names)
    first = next(known, None)
    names.sort(key=lambda name: inputs[name].ndim < 2)  # such as a diffusion model's time step
    return next((name for name in names if first is None or name.endswith(first)), None)


def holds_tokens(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point()


def find_masks(inputs: Inputs) -> dict[str, Mask]:
    """The mask of each half that has one, or that consists of token ids."""
    found = {}
    for half in (ENCODER, DECODER):
        if (main := main_input(inputs, half)) is None:
            continue
        names = sorted((name for name in inputs if half_of(name) == half), key=len, reverse=True)
        masks = (_as_mask(name, inputs[name], inputs[main]) for name in names)
        if mask := next(filter(None, masks), None):
            found[half] = mask
        elif holds_tokens(inputs[main]):
            found[half] = Mask(torch.ones_like(inputs[main], dtype=torch.bool))
    return found


def _as_mask(name: str, mask: torch.Tensor, main: torch.Tensor) -> Mask | None:
    if not mask.ndim or len(mask) != len(main) or main.ndim < 2:
        return None
    if re.fullmatch(LENGTHS, name) and mask.ndim == 1:
        length = next((size for size in main.shape[1:] if size == mask.max()), main.shape[1])
        return Mask(torch.arange(length, device=mask.device) < mask[:, None], name)
    is_standard = re.fullmatch(STANDARD_MASK, name)
    if name == "pixel_mask":
        return Mask(mask != 0, name) if _axes(main, mask) else None
    if not (is_standard or re.fullmatch(OTHER_MASK, name)) or mask.ndim < 2:
        return None
    if mask[0].numel() != max(mask.shape[1:]) or not (axes := _axes(main, mask := mask.flatten(1))):
        return None
    if mask.is_floating_point() and (lowest := float(mask.min())) <= -1e4:  # added to the scores
        return Mask(mask == 0, name, lowest)
    ones = mask != 0
    if not is_standard and ((ones & (mask != 1)).any() or (ones.diff(dim=1).sum(1) > 1).any()):
        return None  # it weighs tokens, or hides some here and there
    # PyTorch marks the padding, and most other code the tokens. The padding is the side that
    # repeats one value, or else the side that no sample consists of.
    values, sides = main.movedim(axes[0], 1), (~ones, ones)
    uniform = [v for v in (0, 1) if ((part := values[sides[v]]) == part[:1]).all()]
    possible = [v for v in (0, 1) if not sides[v].all(1).any()]
    usual = 0 if is_standard else int(not ones[0, 0].item())
    padding = next((each[0] for each in (uniform, possible) if len(each) == 1), usual)
    return Mask(~sides[padding], name, padding)


def _axes(tensor: torch.Tensor, mask: torch.Tensor) -> list[int]:
    """The axes of a tensor that a mask covers: those after the batch, or else the last ones."""
    count = mask.ndim - 1
    starts = (1, tensor.ndim - count) if count == 1 else (tensor.ndim - count,)
    fitting = (s for s in starts if s > 0 and tensor.shape[s : s + count] == mask.shape[1:])
    return next((list(range(start, start + count)) for start in fitting), [])


def cut(
    inputs: Inputs, masks: Mapping[str, Mask], extents: Mapping[str, tuple[int, ...]]
) -> Inputs:
    """The inputs up to these sizes of each half."""
    result = dict(inputs)
    for name, tensor in inputs.items():
        if (half := half_of(name)) in extents:
            real, sizes = masks[half].real, extents[half]
            cuts = dict(zip(_axes(tensor, real), sizes, strict=False))
            is_square = tensor.shape[-2:] == 2 * real.shape[1:]
            if is_square and name.endswith("mask") and name != masks[half].name:
                cuts = dict.fromkeys((-2, -1), sizes[0])  # which token may attend to which
            if name == masks[half].name and tensor.ndim == 1:
                tensor = masks[half].ending_at(tensor, sizes[0])
            for axis, size in cuts.items():
                tensor = tensor.narrow(axis, 0, min(size, tensor.shape[axis]))
            result[name] = tensor.contiguous()
    return result


def real_values(tensor: torch.Tensor, mask: Mask | None) -> list[np.ndarray]:
    """Each sample of a tensor on the CPU, without its padding."""
    axes = _axes(tensor, mask.real) if mask else []
    values = np.moveaxis(tensor.numpy(), axes, range(1, len(axes) + 1))
    if not (mask and axes):
        return [np.ascontiguousarray(sample) for sample in values]
    return [sample[real] for sample, real in zip(values, mask.real.cpu().numpy(), strict=True)]


def padded_on_the_right(inputs: Inputs, masks: Mapping[str, Mask]) -> Inputs:
    """The inputs that change when the padding moves to the right.

    Left padding would shift a sample's positions by an amount that depends on its batch.
    """
    result = {}
    for half, mask in masks.items():
        if mask.real.ndim > 2 or not (shifts := mask.real.byte().argmax(1)).any():
            continue
        length, device = mask.real.shape[1], shifts.device
        columns = (torch.arange(length, device=device) + shifts[:, None]) % length
        rows = torch.arange(len(shifts), device=device)[:, None]
        for name, tensor in inputs.items():
            if half_of(name) == half and tensor.shape[:1] == shifts.shape:
                for axis in _axes(tensor, mask.real):
                    result[name] = tensor.movedim(axis, 1)[rows, columns].movedim(1, axis)
    return result
