"""A model's logits, and a language model's at chosen positions."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerscope.errors import InputError
from layerscope.models.anatomy import is_hugging_face
from layerscope.models.batches import Batch
from layerscope.models.calling import first_tensor
from layerscope.models.network import Network


def logits_of(network: Network, batch: Batch) -> Any:
    """What a user's model returns. If it ends in a softmax, the logarithms of that."""
    output = network.call(batch)
    x = first_tensor(output.get("logits", output) if isinstance(output, dict) else output)
    if x is None or not x.is_floating_point() or not x.numel() or x.min() < 0:
        return x
    rounding = max(1e-4, *(2 * torch.finfo(each.dtype).eps for each in (x, network.like)))
    if (x.float().sum(-1) - 1).abs().max() > rounding:
        return x
    return x.float().clamp(min=torch.finfo(torch.float32).tiny).log()


@torch.no_grad()
def vocabulary_size(network: Network, batch: Batch) -> int | None:
    """`None` unless the model is causal, and has an output for each token that it can read."""
    if not network.causal:
        return None
    if is_hugging_face(network.model):
        head = network.model.get_output_embeddings()
        return None if head is None else len(head.weight)
    output = logits_of(network, batch)
    sizes = {m.num_embeddings for m in network.model.modules() if isinstance(m, nn.Embedding)}
    return int(output.shape[-1]) if output is not None and output.shape[-1] in sizes else None


def logits_at(network: Network, batch: Batch, rows: Any, positions: Any) -> torch.Tensor:
    """The logits of these tokens of a batch: tokens x vocabulary."""
    if is_hugging_face(network.model):
        with head_only_at(network.model, rows, positions):
            return network.call(batch, network.model).logits[0].float()
    states: list[torch.Tensor] = []
    with replace(network, layers=network.layers[-1:]).watching(
        batch, lambda _, x: states.append(x)
    ):
        output = logits_of(network, batch)
    if output.shape[:-1] == batch.main.shape:
        return output[rows, positions].float()
    # Like nanoGPT, the model applies its head to the last token alone. Find that head.
    shape, last = (output.shape[-1], states[0].shape[-1]), states[0][:, -1]
    heads = (m for m in network.model.modules() if isinstance(m, nn.Linear))
    for head in (each for each in heads if each.weight.shape == shape):
        if torch.allclose(head(last).flatten(), output.flatten(), rtol=1e-2, atol=1e-3):
            return head(states[0][rows, positions]).float()
    raise InputError(
        f"{type(network.model).__name__} must return logits for every token, as batch x tokens x "
        f"vocabulary, but their shape is {tuple(output.shape)}."
    )


def head_only_at(model: Any, rows: Any, positions: Any) -> Any:
    """A context in which a Hugging Face model's head sees only these tokens, as a batch of one."""
    return model.get_output_embeddings().register_forward_pre_hook(
        lambda _, args: args[0][rows, positions][None]
    )
