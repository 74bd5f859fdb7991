"""Naming a model's layers: its embeddings, blocks and final norm, or what the user asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from torch import nn

from layerscope.errors import InputError
from layerscope.layers import block_name, is_pattern, select
from layerscope.models import anatomy
from layerscope.models.blocks import Block, find_blocks, listed_features, stages
from layerscope.models.calling import Tap
from layerscope.models.network import Layer
from layerscope.models.padding import DECODER, ENCODER
from layerscope.models.residuals import with_residuals
from layerscope.models.trials import Trials


def submodules(model: nn.Module, body: nn.Module) -> dict[str, nn.Module]:
    """Each submodule by its path, which may start at the model or at its backbone."""
    every = [*body.named_modules(), *model.named_modules()]
    return {path: module for path, module in every if path}


class Namer:
    def __init__(self, model: nn.Module, halves: dict[str, nn.Module], trials: Trials) -> None:
        self.model, self.halves, self.trials, self.trace = model, halves, trials, trials.alone
        self.paths = {module: path for path, module in model.named_modules()}
        inside = {half: set(root.modules()) for half, root in halves.items()}
        self._in_decoder = inside.get(DECODER, set()) - inside[ENCODER]

    def layer(self, name: str, tap: Tap) -> Layer | None:
        """`None` if the value there does not have one entry for each sample."""
        if not (layout := self.trials.layout(tap)):
            return None
        shape = self.trace.shapes[tap]
        sides = [size for axis, size in enumerate(shape) if axis not in layout.features]
        tokens = math.prod(sides)
        return Layer(
            name,
            tap,
            self.paths[tap.module],
            layout,
            tokens,
            shape.numel() // tokens,
            self.trace.calls[tap.module, tap.is_input],
            is_grid=len(sides) > 2,
            half=DECODER if tap.module in self._in_decoder else ENCODER,
        )

    def standard(self, optional: bool) -> tuple[list[Layer], list[Layer]]:
        """The default layers, and the blocks among them. `optional` allows there to be none."""
        layers, blocks = [], []
        for half, root in self.halves.items():
            every = find_blocks(root, self.trace)
            found = [block for block in every if self._is_per_sample(block.output)]
            if every and not found and not optional:
                raise InputError(
                    f"the blocks of {type(self.model).__name__} do not return one sequence for "
                    "each sample. Name some of its submodules under `layers`."
                )
            if not found:
                continue
            if anatomy.is_users_own(self.model):
                found = with_residuals(found, root, self.trace)
            named = {block_name(i): block for i, block in enumerate(found, 1)}
            taps = dict(self._embeddings(found[0], half))
            taps |= {name: block.output for name, block in named.items()}
            taps |= self._beyond_blocks(found, root)
            for name, tap in sorted(taps.items(), key=lambda item: self.trace.moments[item[1]]):
                if layer := self.layer("decoder_" * (half == DECODER) + name, tap):
                    parts, _, is_branch, base = named.get(name, Block((), tap))
                    layers.append(
                        replace(layer, half=half, parts=parts, is_branch=is_branch, base=base)
                    )
                    blocks += layers[-1:] if parts else []
        return layers, blocks

    def _is_per_sample(self, tap: Tap) -> bool:
        """Not so a block that returns sequences within each sample, as well as the sample's own."""
        layout, shape = self.trials.layout(tap), self.trace.shapes[tap]
        return layout is not None and (1 in (shape[0], shape[layout.batch]) or len(shape) < 3)

    def _beyond_blocks(self, found: list[Block], root: nn.Module) -> dict[str, Tap]:
        """What the model computes after the last block of each stage, and after the very last."""
        known, taps = [block.output for block in found], {}
        scope = set((root if len(self.halves) > 1 else self.trials.body).modules())
        if norm := self._norm_after(known[-1], scope):
            taps["final_norm"] = norm
        ends = {
            f"stage_{number}": self._end_of(stage, found, scope)
            for number, stage in enumerate(listed_features(root) or stages(root), 1)
            if found[0].parts == (found[0].output,)
        }
        if anatomy.is_hugging_face(root) and len(self.trace.shapes.get(Tap(root), ())) > 2:
            ends["output"] = Tap(root)
        for name, tap in ends.items():
            if tap and self._is_new(tap, [*known, *taps.values()]):
                taps[name] = tap
        return taps

    def _end_of(self, stage: nn.Module, found: list[Block], scope: set[nn.Module]) -> Tap | None:
        """A stage's output. A stage that is only a list of blocks may be followed by a norm."""
        if Tap(stage) in self.trace.shapes:
            return Tap(stage)
        inside = set(stage.modules())
        for block, following in pairwise(found):
            if block.output.module in inside and following.output.module not in inside:
                return self._norm_after(block.output, scope, following.entry)
        return None

    def _norm_after(self, tap: Tap, scope: set[nn.Module], before: Tap | None = None) -> Tap | None:
        """The first norm of the same values. Several streams of a text may be merged first."""
        shapes, last = self.trace.shapes, self.layer("", tap)
        for later in takewhile(lambda each: each != before, self.trace.after(tap)):
            if later.is_input or later.module not in scope or not anatomy.is_norm(later.module):
                continue
            merged = self.trials.sample.is_text and len(shapes[tap]) > 3
            own = self.layer("", later)
            if last and own and own.tokens == last.tokens and (own.width == last.width) != merged:
                return later
        return None

    def _is_new(self, tap: Tap, known: list[Tap]) -> bool:
        """Whether it is more than the layer before it, rearranged or without its padding."""
        values, moments = self.trace.values, self.trace.moments
        earlier = [each for each in known if moments[each] <= moments[tap] and each in values]
        if tap in known or tap not in values or not earlier:
            return False
        own, before = values[tap].flatten(), values[max(earlier, key=moments.__getitem__)].flatten()
        if len(own) != len(before) and not self.trials.sample.is_text:
            return True
        spots = own[:: max(len(own) // 8, 1) | 1]
        return not all((before == value).any() for value in (*spots, own.max(), own.min()))

    def _embeddings(self, first: Block, half: str) -> list[tuple[str, Tap]]:
        if half == DECODER or self.trials.sample.main.ndim < 4:
            return [("embed", first.entry)]
        patches, moments = anatomy.patch_embedding(self.trials.body), self.trace.moments
        if patches is None or moments.get(Tap(patches), len(moments)) > moments[first.entry]:
            return [("patch_embed", first.entry)]
        return [("patch_embed", Tap(patches)), ("pos_embed", first.entry)]

    def chosen(self, wanted: Sequence[str], standard: list[Layer]) -> list[Layer]:
        """The layers that the user named. A pattern skips modules that cannot be layers."""
        named, modules = {x.name: x for x in standard}, submodules(self.model, self.trials.body)
        passes = {
            path: {
                layer.name: layer
                for tap in self.trace.outputs(module)
                if (layer := self._pass_of(path, tap))
            }
            for path, module in modules.items()
            if any(map(is_pattern, wanted)) or path in {name.partition("@")[0] for name in wanted}
        }
        single = {name: layer for each in passes.values() for name, layer in each.items()}
        found: dict[tuple[Tap, bool], Layer] = {}
        for asked in wanted:
            valid = [*named, *single] if is_pattern(asked) else [*named, *modules, *single]
            for name in select([asked], valid):
                if layer := named.get(name) or single.get(name):
                    layers = [layer]
                elif not (layers := list(passes[name].values())):
                    ran = self.trace.outputs(modules[name])
                    fault = "gives no entry for each sample" if ran else "does not run on this data"
                    raise InputError(f"`{name}` {fault}, so it cannot be a layer.")
                for layer in layers:  # a pattern can match both paths of one module
                    found.setdefault((layer.tap, layer.name in named), layer)
        return sorted(found.values(), key=lambda layer: self.trace.moments[layer.tap])

    def _pass_of(self, path: str, tap: Tap) -> Layer | None:
        shared = self.trace.calls[tap.module, False] > 1
        return self.layer(f"{path}@{tap.call + 1}" if shared else path, tap)

    def outermost(self) -> list[Layer]:
        """The model's outermost submodules that ran, which are its layers if it has no blocks."""

        def inside(parent: nn.Module) -> list[Tap]:
            children = parent.children()
            return [tap for each in children for tap in self.trace.outputs(each) or inside(each)]

        paths = {module: path for path, module in self.trials.body.named_modules()}
        taps = sorted(set(inside(self.trials.body)), key=self.trace.moments.__getitem__)
        if layers := [x for tap in taps if (x := self._pass_of(paths[tap.module], tap))]:
            return layers
        raise InputError(
            f"found no layers in {type(self.model).__name__}. Name its submodules under `layers`."
        )
