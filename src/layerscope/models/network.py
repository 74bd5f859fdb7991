"""A model with named layers, each of which can be watched as batch x tokens x width."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from layerscope.errors import InputError
from layerscope.layers import block_name, select
from layerscope.models import anatomy
from layerscope.models.batches import Batch
from layerscope.models.devices import full_precision


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module
    path: str
    is_input: bool = False
    """Whether the layer is what goes into `module`, and not what comes out."""
    channels_last: bool = False
    prefix: int = 0
    """Leading tokens that `mean` leaves out: class, register and distillation, or position 0."""
    tokens: int = 0
    width: int = 0

    def as_tokens(self, value: torch.Tensor) -> torch.Tensor:
        if value.ndim == 4:
            return value.flatten(1, 2) if self.channels_last else value.flatten(2).mT
        return value if value.ndim == 3 else value.reshape(len(value), 1, -1)


Visit = Callable[[Layer, torch.Tensor], None]


@dataclass(frozen=True)
class Network:
    model: Any
    body: Any
    layers: list[Layer]
    blocks: list[Layer]
    has_class_token: bool
    causal: bool
    text: bool

    @property
    def parameter(self) -> torch.Tensor:
        return next(self.body.parameters())

    @property
    def tokens_per_image(self) -> int:
        """For sizing batches. The wide early layers of a convolutional net are cheap."""
        return max(sorted(layer.tokens for layer in self.layers)[len(self.layers) // 2], 1)

    def call(self, batch: Batch, part: Any = None) -> Any:
        return _call(self.body if part is None else part, batch)

    @contextmanager
    def watching(self, visit: Visit) -> Iterator[None]:
        """Call `visit` as each layer is computed, before anything can change it in place."""

        def see(layer: Layer, value: torch.Tensor) -> None:
            visit(layer, layer.as_tokens(value))

        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(_tap(layer.module, layer.is_input, partial(see, layer)))
            yield

    def visit(self, batch: Batch, visit: Visit) -> None:
        with self.watching(visit), torch.no_grad(), full_precision(self.parameter.device):
            self.call(batch)


def _call(module: Any, batch: Batch) -> Any:
    if not isinstance(batch.inputs, dict):
        return module(batch.inputs)
    caches = getattr(getattr(module, "config", None), "use_cache", False)
    return module(**(batch.inputs | {"use_cache": False} if caches else batch.inputs))


def first_tensor(value: Any) -> Any:
    """The hidden state in what a module takes or returns: a tensor, tuple or ModelOutput."""
    values = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, tuple | list)
        else [value]
    )
    return next((item for item in values if isinstance(item, torch.Tensor)), None)


def _tap(module: nn.Module, is_input: bool, receive: Callable[[Any], None]) -> Any:
    if is_input:
        return module.register_forward_pre_hook(
            lambda _, args, named: receive(first_tensor([*args, *named.values()])), with_kwargs=True
        )
    return module.register_forward_hook(lambda _, __, output: receive(first_tensor(output)))


def _trace(body: nn.Module, batch: Batch) -> list[tuple[nn.Module, bool, torch.Tensor]]:
    """Every module's input and output for one sample, in order, as shapes without storage."""
    events: list[tuple[nn.Module, bool, torch.Tensor]] = []

    def note(module: nn.Module, is_input: bool, value: Any) -> None:
        if value is not None:
            events.append((module, is_input, value.to("meta")))

    with ExitStack() as stack, torch.no_grad():
        for module in body.modules():
            for is_input in (True, False):
                stack.enter_context(_tap(module, is_input, partial(note, module, is_input)))
        _call(body, batch.one())
    return events


def inspect(
    model: nn.Module,
    batch: Batch,
    wanted: Sequence[str] | None = None,
    class_token: bool | None = None,
) -> Network:
    """Name the model's layers, by running one sample through it.

    `class_token` says whether sequences begin with one, where the model cannot tell.
    """
    model, text = anatomy.unwrapped(model), batch.mask is not None
    body = anatomy.backbone(model, text)
    causal = text and anatomy.reads_left_to_right(model, body)
    if getattr(getattr(model, "config", None), "mask_ratio", None) is not None:
        raise InputError(
            "this model hides and shuffles patches at random. Use its timm version, such as "
            "`vit_base_patch16_224.mae`."
        )
    events = _trace(body, batch)
    seen: dict[tuple[nn.Module, bool], list[int]] = {}
    for moment, (module, is_input, _) in enumerate(events):
        seen.setdefault((module, is_input), []).append(moment)
    paths = {module: path for path, module in model.named_modules()}

    def layer(name: str, module: nn.Module, is_input: bool = False) -> Layer:
        moments = seen.get((module, is_input), [])
        if len(moments) != 1:
            raise InputError(
                f"`{paths[module]}` runs {len(moments)} times in a pass, so it cannot be a layer. "
                "Name others under `layers`."
            )
        value = events[moments[0]][2]
        if value.ndim == 0 or len(value) != 1:
            raise InputError(
                f"`{paths[module]}` does not give one entry per sample, so it cannot be a layer."
            )
        layout = getattr(module, "output_fmt", None) or getattr(body, "output_fmt", "")
        last = "NHWC" in str(layout) and not isinstance(module, nn.Conv2d)
        found = Layer(name, module, paths[module], is_input, last)
        _, tokens, width = found.as_tokens(value).shape
        return replace(found, tokens=tokens, width=width)

    stack = sorted(
        (b for b in anatomy.find_blocks(body) if (b, False) in seen), key=lambda b: seen[b, False]
    )
    if wanted and any(len(seen[block, False]) > 1 for block in stack):
        stack = []  # shared blocks, as in ALBERT, leave only what the user names
    blocks = [layer(block_name(i), block) for i, block in enumerate(stack, 1)]
    layers, prefix = list(blocks), 0
    if blocks:
        entry = layer("embed" if text else "pos_embed", stack[0], is_input=True)
        patches = None if text else anatomy.patch_embedding(body)
        if class_token is None:
            class_token = anatomy.has_class_token(model, text)
        prefix = int(causal or class_token)
        if text:
            layers.insert(0, entry)
        elif patches is None or (patches, False) not in seen:
            layers.insert(0, replace(entry, name="patch_embed"))
        else:
            first = layer("patch_embed", patches)
            prefix = max(entry.tokens - first.tokens, 0)
            layers[:0] = [first, entry]
        end = seen[stack[-1], False][0]
        for module, is_input, value in events[end + 1 :]:
            if (
                not is_input
                and "Norm" in type(module).__name__
                and value.shape == events[end][2].shape
            ):
                layers.append(layer("final_norm", module))
                break
    named = {each.name: each for each in layers}
    if wanted:
        modules = {path: module for module, path in paths.items() if path}
        modules = {path: module for path, module in body.named_modules() if path} | modules
        layers = [
            named.get(name) or layer(name, modules[name])
            for name in select(wanted, named | modules)
        ]
        layers.sort(key=lambda each: seen[each.module, each.is_input])
    elif not layers:
        layers = [
            layer(name, child)
            for name, child in body.named_children()
            if len(seen.get((child, False), ())) == 1
        ]
    if not layers:
        raise InputError("found no layers in this model. Name its submodules under `layers`.")

    def with_prefix(each: Layer) -> Layer:
        return replace(each, prefix=prefix) if blocks and each.tokens == blocks[0].tokens else each

    has_class_token = bool(class_token and prefix and not causal)
    return Network(
        model,
        body,
        [*map(with_prefix, layers)],
        [*map(with_prefix, blocks)],
        has_class_token,
        causal,
        text,
    )
