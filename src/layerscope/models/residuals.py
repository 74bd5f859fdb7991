"""Blocks that return only a branch, which their parent adds to the residual stream.

In `x = x + block(x)` the layer is the sum, and not what the block returns.
"""

from itertools import groupby, takewhile

import torch
from torch import nn

from layerscope.models.blocks import Block, stages
from layerscope.models.calling import Tap
from layerscope.models.trace import Trace


def with_residuals(found: list[Block], root: nn.Module, trace: Trace) -> list[Block]:
    """The blocks, each ending after its residual. Branches that share a list form one block."""
    ends = [*(block.output for block in found[1:]), None]
    result: list[Block] = []
    for block, end in zip(found, ends, strict=True):
        before = result[-1] if result else None
        if stream := _stream_after(block, before, end, trace):
            block = block._replace(output=stream, is_branch=True)
        elif not end and before and _adds_plainly(before, trace):
            block = block._replace(is_branch=True, base=block.entry)
        result.append(block)
    lists = [stage for stage in stages(root) if isinstance(stage, nn.ModuleList)]
    owner = {module: stage for stage in lists for module in stage}

    def group_of(block: Block) -> object:
        return owner.get(block.parts[0].module, block) if block.is_branch else block

    groups = (list(group) for _, group in groupby(result, group_of))
    return [each[-1]._replace(parts=sum((x.parts for x in each), ())) for each in groups]


def _stream_after(block: Block, before: Block | None, end: Tap | None, trace: Trace) -> Tap | None:
    """The first later value that is an earlier one plus the block's output."""
    values, branch = trace.values, trace.values.get(block.output)
    if branch is None or len(block.parts) > 1:
        return None
    # The parent may apply a norm before the block, so its input need not be the stream.
    start = trace.moments[before.output] if before else 0
    earlier = list(trace.shapes)[start : trace.moments[block.entry] + 1]
    later = takewhile(lambda tap: tap != end, trace.after(block.output))
    bases, sums = (
        [tap for tap in taps if tap in values and values[tap].shape == branch.shape]
        for taps in (earlier, later)
    )
    for tap in sums:
        is_new = not torch.equal(values[tap], branch)
        if is_new and any(_is_multiple(values[tap] - values[base], branch) for base in bases):
            return tap
    return None


def _adds_plainly(block: Block, trace: Trace) -> bool:
    given, branch, stream = map(trace.values.get, (block.entry, block.parts[0], block.output))
    if not block.is_branch or given is None or branch is None or stream is None:
        return False
    return torch.equal(given + branch, stream)


def _is_multiple(step: torch.Tensor, branch: torch.Tensor) -> bool:
    """Whether the step is the branch, times one factor for each feature."""
    rounding = max(1e-3, 8 * torch.finfo(step.dtype).eps)
    step, branch = (x.float().reshape(-1, x.shape[-1]) for x in (step, branch))
    factors = (step * branch).sum(0) / branch.square().sum(0).clamp(min=1e-30)
    factors = factors if len(step) > 3 else factors.median()  # few rows would fit any factors
    fits = (step - factors * branch).norm() <= rounding * step.norm()
    return bool(fits and step.any() == branch.any())
