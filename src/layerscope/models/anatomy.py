"""The parts of a model, as its library's interfaces name them."""

from typing import Any

from torch import nn

from layerscope.data.user_code import signature_of
from layerscope.errors import InputError
from layerscope.models import blocks
from layerscope.models.batches import Batch
from layerscope.models.padding import DECODER, ENCODER, main_input
from layerscope.settings.base import MAX_TOKENS


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "base_model_prefix")


def is_users_own(model: nn.Module) -> bool:
    """Whether it comes from neither transformers nor timm."""
    return not (is_hugging_face(model) or hasattr(model, "pretrained_cfg"))


def takes(module: Any, argument: str) -> bool:
    return argument in signature_of(module.forward).parameters


def has_language_head(config: Any) -> bool:
    """Whether transformers loads this configuration as a model that generates text."""
    import transformers

    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        return False
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # BERT and its kin can be either
        return bool(getattr(config, "is_decoder", False))
    remote = getattr(config, "auto_map", None) or {}
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote


def context_length(model: Any, tokenizer: Any) -> int:
    positions, stated = None, tokenizer.model_max_length
    if is_hugging_face(model):
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        stated = None if has_language_head(model.config) else stated
    return int(min(limit for limit in (positions, stated, MAX_TOKENS) if limit and limit > 0))


def unwrapped(model: Any) -> Any:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def headless(model: Any) -> Any:
    """A Hugging Face model without its head. DINOv3's `base_model` lacks the embeddings too."""
    names = model.main_input_name
    first = names if isinstance(names, str) else names[0]
    return model.base_model if takes(model.base_model, first) else model


def lacks_decoder_inputs(model: Any, batch: Batch) -> bool:
    return (
        is_hugging_face(model)
        and takes(model, "decoder_input_ids")
        and main_input(batch.inputs, DECODER) is None
        and model.get_encoder() is not model
    )


def decoder_start(model: Any) -> int:
    """The token with which the decoder of an encoder-decoder begins."""
    configs = (getattr(model, name, None) for name in ("config", "generation_config"))
    stated = (getattr(config, "decoder_start_token_id", None) for config in configs)
    if (start := next((token for token in stated if token is not None), None)) is None:
        raise InputError(
            "`target_column` needs an encoder-decoder model that has a `decoder_start_token_id`."
        )
    return int(start)


def backbone(model: Any, batch: Batch) -> Any:
    """The part that these inputs pass through. It computes no logits of a language model."""
    if not is_hugging_face(model):
        return model
    if lacks_decoder_inputs(model, batch):
        return model.get_encoder()
    body = headless(model)
    if batch.is_text and "pixel_values" in batch.inputs:
        return body
    tower = "text" if batch.is_text else "audio" if "input_features" in batch.inputs else "vision"
    return getattr(body, f"{tower}_model", None) or getattr(body, "timm_model", body)


def possible_halves(body: nn.Module) -> list[dict[str, nn.Module]]:
    """Where the blocks may be, most likely first. Which of these parts run depends on the input."""
    children = (dict(module.named_children()) for module in body.modules())
    pairs = [
        {half: parts[half] for half in (ENCODER, DECODER)}
        for parts in children
        if all(half in parts and blocks.candidates(parts[half]) for half in (ENCODER, DECODER))
    ]
    reader = getattr(body, "language_model", None) if is_hugging_face(body) else None
    return [*([{ENCODER: reader}] if reader else []), *pairs[:1], {ENCODER: body}]


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def patch_embedding(body: Any) -> nn.Module | None:
    names = ("patch_embed", "patch_embeddings", "patch_embedding", "conv_proj")
    return next(
        (module for path, module in body.named_modules() if path.rpartition(".")[2] in names), None
    )
