"""Finding a model's blocks: stacks of modules in its structure, in the order in which they ran."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from layerscope.models.calling import Tap
from layerscope.models.trace import Trace


class Block(NamedTuple):
    parts: tuple[Tap, ...]
    """The outputs of the calls that it consists of, in order."""
    output: Tap
    is_branch: bool = False
    """Whether its parent adds what it returns to the residual stream, which is then its output."""
    base: Tap | None = None
    """What must be added to `output`, if no module is given the sum."""

    @property
    def entry(self) -> Tap:
        return replace(self.parts[0], is_input=True)


def listed_features(root: Any) -> list[nn.Module]:
    """The modules whose outputs timm lists as a model's features, without the stem."""
    info, modules = getattr(root, "feature_info", ()), dict(root.named_modules())
    listed = [entry["module"] for entry in getattr(info, "info", info) if entry["module"]]
    found = modules.keys() >= set(listed)
    return [modules[path] for path in listed if found and not path.startswith("stem")]


def stages(root: Any) -> list[nn.Module]:
    """The modules that are blocks or hold them."""
    if _is_stack(getattr(root, "blocks", None)):  # timm's list may skip some of these
        return list(root.blocks)
    return listed_features(root) or [stage for stack in _main_stacks(root) for stage in stack]


def _main_stacks(root: Any) -> list[Any]:
    """A Hugging Face model may also have stacks that only feed its encoder, or read from it.

    It declares the classes of its blocks, or else they are those of its encoder's outermost stack.
    """
    stacks = [stack for _, stack in _stacks(root)]
    if not hasattr(root, "config"):
        return stacks
    inner = list(_stacks(getattr(root, "encoder", None))) or list(_stacks(root))
    outermost = min((depth for depth, _ in inner), default=0)
    for kinds in (
        _declared([root]),
        _declared(root.children()),
        {type(stage) for depth, stack in inner if depth == outermost for stage in stack},
    ):
        if found := [stack for stack in stacks if any(type(stage) in kinds for stage in stack)]:
            return found
    return []


def _declared(models: Iterable[Any]) -> set[Any]:
    """The classes whose outputs these Hugging Face models report as their hidden states."""
    recorded = (
        (getattr(m, "_can_record_outputs", None) or {}).get("hidden_states") for m in models
    )
    listed = (x for each in recorded for x in (each if isinstance(each, list) else [each]))
    return {getattr(each, "target_class", each) for each in listed}


def candidates(root: Any) -> list[nn.Module]:
    """The modules that are blocks if they run. Some convolutional nets list only activations."""
    every = stages(root)
    weighted = list(filter(_has_weights, every))
    chosen = weighted if 2 * len(weighted) > len(every) else every
    return list(dict.fromkeys(block for stage in chosen for block in _opened(stage)))


def find_blocks(root: nn.Module, trace: Trace) -> list[Block]:
    """One block for each time that a candidate ran, so a shared block gives one for each pass."""
    if rounds := _rounds(root, trace):
        return rounds
    taps = [tap for module in candidates(root) for tap in trace.outputs(module)]
    taps = taps or _repeated(root, trace)
    ran = (tap for tap in taps if replace(tap, is_input=True) in trace.shapes)
    return [Block((tap,), tap) for tap in sorted(ran, key=trace.moments.__getitem__)]


def _repeated(root: nn.Module, trace: Trace) -> list[Tap]:
    """The passes of a block that is in no list, because the model applies it again and again."""
    for module in root.modules():
        taps = trace.outputs(module)
        if len(taps) > 1 and _is_compound(module) and all(_keeps_shape(t, trace) for t in taps):
            return taps
    return []


def _rounds(root: nn.Module, trace: Trace) -> list[Block]:
    """Blocks whose parts stand in separate lists, such as `attentions` and `ffns`.

    The parent may add the residual itself, so a block ends where the next module takes over.
    """
    inside = {module for block in candidates(root) for module in block.modules()}
    for parent in (module for module in root.modules() if module not in inside):
        lists = [
            each
            for each in parent.children()
            if isinstance(each, nn.ModuleList) and len(each) > 1 and _each_ran_once(each, trace)
        ]
        if sum(map(_is_stack, lists)) < 2 or len({len(each) for each in lists}) > 1:
            continue
        order = trace.moments.__getitem__
        rounds = [sorted(map(Tap, modules), key=order) for modules in zip(*lists, strict=True)]
        taps = [tap for each in rounds for tap in each]
        if taps == sorted(taps, key=order) and len({trace.shapes[tap] for tap in taps}) == 1:
            return [Block(tuple(each), _handed_on(each[-1], trace)) for each in rounds]
    return []


def _handed_on(last: Tap, trace: Trace) -> Tap:
    later = (t for t in trace.after(last) if t.is_input and trace.shapes[t] == trace.shapes[last])
    return next(later, last)


def _each_ran_once(modules: nn.ModuleList, trace: Trace) -> bool:
    return all(len(trace.outputs(m)) == 1 and _keeps_shape(Tap(m), trace) for m in modules)


def _keeps_shape(output: Tap, trace: Trace) -> bool:
    return trace.shapes[output] == trace.shapes.get(replace(output, is_input=True))


def _stacks(module: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    if _is_stack(module):
        yield depth, module
    elif module is not None:
        for child in module.children():
            yield from _stacks(child, depth + 1)


def _is_stack(module: Any) -> bool:
    if not isinstance(module, nn.ModuleList | nn.Sequential) or not len(module):
        return False
    # Hybrid models mix classes of block in one list, so a ModuleList need not be uniform.
    uniform = isinstance(module, nn.ModuleList) or len({type(child) for child in module}) == 1
    return uniform and all(map(_is_compound, module))


def _opened(stage: Any) -> list[nn.Module]:
    """A stage of Swin or of a convolutional net holds several blocks."""
    for inner in (stage, getattr(stage, "blocks", None), getattr(stage, "layers", None)):
        if _is_stack(inner):
            return list(inner)  # type: ignore[arg-type]
    return [stage]


def _is_compound(module: nn.Module | None) -> bool:
    return module is not None and next(module.children(), None) is not None and _has_weights(module)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
