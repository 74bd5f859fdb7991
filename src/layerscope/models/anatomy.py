"""Finding a model's blocks and embeddings from its library's interfaces and its own structure."""

from collections.abc import Iterator
from inspect import signature
from typing import Any

from torch import nn

from layerscope.settings.base import MAX_TOKENS

CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "base_model_prefix")


def is_causal(config: Any) -> bool:
    import transformers

    kind = type(config)
    if getattr(config, "is_encoder_decoder", False):
        return False
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # BERT and its kin can be either
        return bool(getattr(config, "is_decoder", False))
    remote = getattr(config, "auto_map", None) or {}
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote


def context_length(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    stated = tokenizer.model_max_length if not is_causal(model.config) else None
    return int(min(limit for limit in (positions, stated, MAX_TOKENS) if limit))


def reads_left_to_right(model: Any, body: Any) -> bool:
    """A causal language model, or CLIP's text tower, which is masked like one."""
    return is_hugging_face(model) and (is_causal(model.config) or "CLIPText" in type(body).__name__)


def unwrapped(model: Any) -> Any:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def backbone(model: Any, text: bool) -> Any:
    """The part that holds the layers. Calling it computes no logits of a language model."""
    if not is_hugging_face(model):
        return model
    if getattr(model.config, "is_encoder_decoder", False):
        return model.get_encoder()
    return getattr(headless(model), "text_model" if text else "vision_model", headless(model))


def headless(model: Any) -> Any:
    """A Hugging Face model without its head. DINOv3's `base_model` lacks the embeddings too."""
    whole = model.main_input_name in signature(model.base_model.forward).parameters
    return model.base_model if whole else model


def find_blocks(body: Any) -> list[nn.Module]:
    """timm lists its stages. In any other model they are the stacks of modules of one class."""
    info, modules = getattr(body, "feature_info", ()), dict(body.named_modules())
    listed = [entry["module"] for entry in getattr(info, "info", info) if entry["module"]]
    if _is_stack(getattr(body, "blocks", None)):  # its list of stages may skip some of these
        stages = list(body.blocks)
    elif listed and modules.keys() >= set(listed):
        stages = [modules[path] for path in listed if not path.startswith("stem")]
    else:
        stages = [stage for stack in _stacks(body) for stage in stack]
    return [block for stage in stages if _has_weights(stage) for block in _opened(stage)]


def _stacks(module: Any) -> Iterator[Any]:
    if _is_stack(module):
        yield module
    else:
        for child in module.children():
            yield from _stacks(child)


def _is_stack(module: Any) -> bool:
    if not isinstance(module, nn.ModuleList | nn.Sequential) or not len(module):
        return False
    # Hybrid models mix classes of block in one list, so a ModuleList need not be uniform.
    uniform = isinstance(module, nn.ModuleList) or len({type(child) for child in module}) == 1
    return uniform and all(
        next(child.children(), None) is not None and _has_weights(child) for child in module
    )


def _opened(stage: Any) -> list[nn.Module]:
    """A stage of Swin or of a convolutional net holds several blocks."""
    for inner in (stage, getattr(stage, "blocks", None), getattr(stage, "layers", None)):
        if _is_stack(inner):
            return list(inner)  # type: ignore[arg-type]
    return [stage]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def patch_embedding(body: Any) -> nn.Module | None:
    names = ("patch_embed", "patch_embeddings", "patch_embedding", "conv_proj")
    return next(
        (module for path, module in body.named_modules() if path.rpartition(".")[2] in names), None
    )


def has_class_token(model: Any, text: bool) -> bool:
    if not text:
        return any(word in name for name, _ in model.named_parameters() for word in CLASS_TOKENS)
    return not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
