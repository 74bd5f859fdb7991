"""Learning how to read a model, by running a few small inputs through it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import nn

from layerscope.models import anatomy, blocks, experiments
from layerscope.models.batches import Batch
from layerscope.models.devices import full_precision, input_like
from layerscope.models.naming import Namer, submodules
from layerscope.models.network import Layer, Network
from layerscope.models.padding import DECODER, ENCODER
from layerscope.models.positions import Positions
from layerscope.models.trials import Trials

NO_DECODER_INPUTS = (
    "only the encoder is measured, because the data has no inputs for the decoder. Give batches "
    "with `decoder_input_ids`, or name a `target_column` in the config."
)
LOOKS_PADDED = (
    "some samples end in a long run of one value, but the batches have no mask, so all positions "
    "count as real. If that is padding, give an `attention_mask` too."
)


@torch.no_grad()
def inspect(
    model: nn.Module,
    examples: Sequence[Batch],
    wanted: Sequence[str] | None = None,
    class_token: bool | None = None,
) -> Network:
    """Find the model's layers, and how to batch and pool them, from the longest of the examples.

    `class_token` says whether texts begin with one, if their tokenizer is known.
    """
    examples = [batch.padded_on_the_right() for batch in examples]
    model, example = anatomy.unwrapped(model), _longest(examples)
    body = anatomy.backbone(model, example)
    places = anatomy.possible_halves(body)
    with full_precision(input_like(body).device):
        roots = {root for halves in places for root in halves.values()}
        candidates = {block for root in roots for block in blocks.candidates(root)}
        watched = _watched(model, body, roots, candidates, wanted or ())
        trials = Trials(body, example, watched, candidates)
        ran = (x for x in places if all(blocks.find_blocks(m, trials.alone) for m in x.values()))
        halves = next(ran, places[-1])
        network = _with_layers(model, halves, trials, wanted)
        network = replace(network, batching=experiments.batching(network, trials))
        causal = network.text and experiments.is_causal(network, trials)
        if any(layer.added for layer in network.blocks[:1] or network.layers):
            # timm's models say so if the tokens that they add are all registers.
            class_token = getattr(body, "cls_token", True) is not None
        elif class_token is None and network.text and not causal:
            class_token = _begins_with_class_token(network, trials, examples)
        network = _with_prefixes(network, causal, bool(class_token) and not causal)
    notices = {
        NO_DECODER_INPUTS: anatomy.lacks_decoder_inputs(model, example),
        LOOKS_PADDED: any(map(experiments.looks_padded, examples)),
    }
    return replace(network, notices=tuple(text for text, applies in notices.items() if applies))


def _longest(examples: Sequence[Batch]) -> Batch:
    def size(place: tuple[Batch, int]) -> int:
        return sum(map(math.prod, place[0].extents[place[1]].values()))

    batch, row = max(((batch, row) for batch in examples for row in range(batch.size)), key=size)
    return Batch.of(batch.inputs).take([row])


def _watched(
    model: nn.Module,
    body: nn.Module,
    roots: set[nn.Module],
    candidates: set[nn.Module],
    wanted: Sequence[str],
) -> set[nn.Module]:
    """The modules that may turn out to be layers, whose values the experiments compare."""
    stacked = candidates.union(*map(blocks.listed_features, roots), *map(blocks.stages, roots))
    named = (
        module
        for path, module in submodules(model, body).items()
        if any(fnmatchcase(path, name.partition("@")[0]) for name in wanted)
    )
    # Between the blocks of the user's own model, any module may be given the residual stream.
    others = (m for m in body.modules() if anatomy.is_users_own(model) or anatomy.is_norm(m))
    inside = {module for block in stacked for module in block.modules()}
    return {
        body,
        *roots,
        *(stacked or body.modules()),
        *named,
        *(set(others) - inside),
    }


def _with_layers(
    model: nn.Module, halves: dict[str, nn.Module], trials: Trials, wanted: Sequence[str] | None
) -> Network:
    namer, positions, sample = Namer(model, halves, trials), Positions(trials), trials.sample
    standard, found = namer.standard(optional=bool(wanted))
    found = [positions.described(block) for block in found]
    layers = namer.chosen(wanted, standard) if wanted else standard or namer.outermost()
    is_fixed = ENCODER in sample.masks and sample is trials.example and not trials.smaller
    return Network(
        model,
        trials.body,
        [positions.described(layer) for layer in layers],
        found,
        text=sample.is_text,
        sequence=sample.main.ndim < 4,
        fixed_size=tuple(sample.mask.shape[1:]) if is_fixed else None,
        unhooked=tuple(trials.unhooked),
        split=tuple(trials.split),
    )


def _with_prefixes(network: Network, causal: bool, class_token: bool) -> Network:
    def with_prefix(layer: Layer) -> Layer:
        skips_first = layer.half == DECODER or causal or class_token
        return replace(layer, prefix=layer.added or int(skips_first and layer.aligned))

    return replace(
        network,
        layers=[with_prefix(layer) for layer in network.layers],
        blocks=[with_prefix(block) for block in network.blocks],
        causal=causal,
        has_class_token=class_token,
    )


def _begins_with_class_token(network: Network, trials: Trials, examples: Sequence[Batch]) -> bool:
    """If the model sums a text up in one vector, that shows it. A Hugging Face encoder that does
    not is taken to have a class token if its tokenizer began all texts with the same token."""
    model = network.model
    if DECODER in trials.sample.masks or anatomy.lacks_decoder_inputs(model, trials.sample):
        return False
    if (found := experiments.reads_first_token(network, trials)) is not None:
        return found
    firsts = torch.cat([batch.main[:, 0] for batch in examples])
    return anatomy.is_hugging_face(model) and bool((firsts == firsts[0]).all())
