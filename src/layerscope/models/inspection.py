"""Naming a model's layers, by watching one sample pass through it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from layerscope.errors import InputError
from layerscope.layers import block_name, select
from layerscope.models import anatomy
from layerscope.models.batches import Batch
from layerscope.models.network import Layer, Network, run, tap


class Trace:
    """Every module's input and output for one sample, in order, kept as shapes only."""

    def __init__(self, model: nn.Module, body: nn.Module, batch: Batch) -> None:
        self.body, self.paths = body, {module: path for path, module in model.named_modules()}
        self.events: list[tuple[nn.Module, bool, torch.Tensor]] = []
        image = batch.inputs.get("pixel_values") if isinstance(batch.inputs, dict) else batch.inputs
        self.aspect = (
            image.shape[-2] / image.shape[-1] if image is not None and image.ndim == 4 else 1
        )
        self._moments: dict[tuple[nn.Module, bool], list[int]] = {}
        with ExitStack() as stack, torch.no_grad():
            for module in body.modules():
                for is_input in (True, False):
                    stack.enter_context(
                        tap(module, is_input, partial(self._note, module, is_input))
                    )
            run(body, batch.one())

    def _note(self, module: nn.Module, is_input: bool, value: Any) -> None:
        if value is not None:
            self._moments.setdefault((module, is_input), []).append(len(self.events))
            self.events.append((module, is_input, value.to("meta")))

    def moments(self, module: nn.Module, is_input: bool = False) -> list[int]:
        return self._moments.get((module, is_input), [])

    def layer(self, name: str, module: nn.Module, is_input: bool = False) -> Layer:
        moments, path = self.moments(module, is_input), self.paths[module]
        if len(moments) != 1:
            raise InputError(
                f"`{path}` runs {len(moments)} times in a pass, so it cannot be a layer. "
                "Name others under `layers`."
            )
        value = self.events[moments[0]][2]
        if value.ndim == 0 or len(value) != 1:
            raise InputError(
                f"`{path}` does not give one entry per sample, so it cannot be a layer."
            )
        channels_last = value.ndim == 4 and self._is_channels_last(module, value)
        found = Layer(name, module, path, is_input, channels_last)
        _, tokens, width = found.as_tokens(value).shape
        return replace(found, tokens=tokens, width=width, is_grid=value.ndim == 4)

    def _is_channels_last(self, module: nn.Module, value: torch.Tensor) -> bool:
        """The two axes that have the image's aspect are its grid. Few modules say which."""
        _, a, b, c = value.shape
        last, first = (abs(math.log(ratio / self.aspect)) for ratio in (a / b, b / c))
        if abs(last - first) > 0.01:
            return last < first
        layout = getattr(module, "output_fmt", None) or getattr(self.body, "output_fmt", "")
        return "NHWC" in str(layout) and not isinstance(module, nn.Conv2d)

    def blocks(self, optional: bool) -> list[Layer]:
        stack = sorted(filter(self.moments, anatomy.find_blocks(self.body)), key=self.moments)
        if optional and any(len(self.moments(block)) > 1 for block in stack):
            return []  # shared blocks, as in ALBERT, leave only what the user names
        return [self.layer(block_name(i), block) for i, block in enumerate(stack, 1)]

    def embeddings(self, first_block: Layer, text: bool) -> list[Layer]:
        entry = self.layer("embed" if text else "pos_embed", first_block.module, is_input=True)
        if text:
            return [entry]
        patches = anatomy.patch_embedding(self.body)
        begun = self.moments(first_block.module, is_input=True)
        if patches is None or not self.moments(patches) or self.moments(patches)[0] > begun[0]:
            return [replace(entry, name="patch_embed")]
        return [self.layer("patch_embed", patches), entry]

    def final_norm(self, last_block: Layer) -> list[Layer]:
        (*_, output), *later = self.events[self.moments(last_block.module)[0] :]
        for module, is_input, value in later:
            if not is_input and "Norm" in type(module).__name__ and value.shape == output.shape:
                return [self.layer("final_norm", module)]
        return []

    def chosen(self, wanted: Sequence[str], known: list[Layer]) -> list[Layer]:
        """The layers that the user named. A path may start at the model or its backbone."""
        named = {layer.name: layer for layer in known}
        paths = [*self.body.named_modules(), *((path, m) for m, path in self.paths.items())]
        modules = {path: module for path, module in paths if path}
        layers = [
            named.get(name) or self.layer(name, modules[name])
            for name in select(wanted, [*named, *modules])
        ]
        return sorted(layers, key=lambda layer: self.moments(layer.module, layer.is_input))

    def children(self) -> list[Layer]:
        """The model's direct submodules, which serve as its layers if it has no blocks."""
        once = [(name, m) for name, m in self.body.named_children() if len(self.moments(m)) == 1]
        if not once:
            raise InputError("found no layers in this model. Name its submodules under `layers`.")
        return [self.layer(name, module) for name, module in once]


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def inspect(
    model: nn.Module,
    batch: Batch,
    wanted: Sequence[str] | None = None,
    class_token: bool | None = None,
) -> Network:
    """`class_token` says whether sequences begin with one, where only the tokenizer can tell."""
    model, text = anatomy.unwrapped(model), batch.mask is not None
    if getattr(getattr(model, "config", None), "mask_ratio", None) is not None:
        raise InputError(
            "this model hides and shuffles patches at random. Use its timm version, such as "
            "`vit_base_patch16_224.mae`."
        )
    body = anatomy.backbone(model, text)
    causal = text and anatomy.reads_left_to_right(model, body)
    class_token = anatomy.has_class_token(model, text) if class_token is None else class_token
    trace = Trace(model, body, batch)
    blocks, before, layers = trace.blocks(optional=bool(wanted)), [], []
    if blocks:
        before = trace.embeddings(blocks[0], text)
        layers = [*before, *blocks, *trace.final_norm(blocks[-1])]
    layers = trace.chosen(wanted, layers) if wanted else layers or trace.children()
    tokens = blocks[0].tokens if blocks else max(layer.tokens for layer in layers)
    # Whatever joins the patches before the first block is a class, register or such token.
    joined = before[1].tokens - before[0].tokens if len(before) == 2 else None
    size = max(joined or 0, 0) or getattr(body, "num_prefix_tokens", int(causal or class_token))

    def prefix(layer: Layer) -> int:
        if text or layer.is_grid:
            return size * (text and layer.tokens == tokens)
        if joined is not None and layer.tokens in (before[0].tokens, tokens):
            return max(joined, 0) * (layer.tokens == tokens)
        # The token may join later, or the grid may shrink around it from stage to stage.
        beyond_a_square = _is_square(layer.tokens - size) or layer.tokens == tokens
        return size * (beyond_a_square and not _is_square(layer.tokens))

    layers = [replace(layer, prefix=prefix(layer)) for layer in layers]
    blocks = [replace(block, prefix=prefix(block)) for block in blocks]
    first = blocks[0].prefix if blocks else max(layer.prefix for layer in layers)
    has_class_token = bool(class_token and first and not causal)
    return Network(model, body, layers, blocks, has_class_token, causal, text)
