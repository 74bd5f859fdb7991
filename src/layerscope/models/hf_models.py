"""Hugging Face models, their tokenizers and their image processors."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
from huggingface_hub.utils import enable_progress_bars
from safetensors import SafetensorError

from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.models.anatomy import context_length, headless, is_causal
from layerscope.models.hub import explained
from layerscope.models.preprocess import Preprocess
from layerscope.models.weights import read_weights, require_backbone
from layerscope.settings.sections import Model
from layerscope.storage.checkpoints import damaged
from layerscope.storage.series import Checkpoint

transformers.logging.set_verbosity_error()  # what it warns of when loading is checked below
transformers.logging.disable_progress_bar()
if not HF_HUB_DISABLE_PROGRESS_BARS:
    enable_progress_bars()  # but a download is worth watching


def _fetch(kind: Any, spec: Model, source: str | None = None, **options: Any) -> Any:
    name = str(source or spec.hf)
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    with explained(name):
        options = {"revision": spec.revision, "trust_remote_code": spec.trust_code} | options
        return kind.from_pretrained(name, **options)


def _architecture(config: Any) -> Any:
    """The class that the weights were saved from, so that they keep their head."""
    saved = next(iter(config.architectures or ()), "")
    if is_causal(config) and "For" not in saved:
        return transformers.AutoModelForCausalLM
    remote = getattr(config, "auto_map", None) or {}
    auto = "AutoModelForCausalLM" if "AutoModelForCausalLM" in remote else "AutoModel"
    return getattr(transformers, saved, None) or getattr(transformers, auto)


def load(spec: Model, checkpoint: Checkpoint) -> tuple[Any, bool]:
    """The model, and whether its head holds trained weights."""
    path = Path(checkpoint.path) if checkpoint.path else None
    folder = str(path) if path and (path / "config.json").exists() and not spec.ema else None
    revision = checkpoint.commit or checkpoint.revision or spec.revision
    config = _fetch(transformers.AutoConfig, spec, folder, revision=revision, **spec.args)
    options = {
        "config": config,
        "dtype": getattr(torch, spec.dtype),
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    if path and not folder:
        state = read_weights(path, spec.ema, spec.trust_code)
        heads = [key for key in state if key in ("classifier.weight", "score.weight")]
        kind = type(_empty(config, spec, bool(heads)))
        if heads:
            config.num_labels = len(state[heads[0]])
        model, info = kind.from_pretrained(None, state_dict=state, **options)
    else:
        try:
            # A compiled model, or one with compiled parts, is saved with this in its keys.
            options["key_mapping"] = {r"_orig_mod\.": ""}
            model, info = _fetch(_architecture(config), spec, folder, revision=revision, **options)
        except SafetensorError as error:
            raise damaged(Path(folder or str(spec.hf)), error) from None
    lacking = {*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])}
    prefix = "" if headless(model) is model else f"{model.base_model_prefix}."
    backbone = [
        key
        for key in lacking
        if key.startswith(prefix) and "pooler." not in key and "mask_token" not in key
    ]
    require_backbone(path or spec.hf, backbone, [])
    return model, bool(prefix) and not lacking


def _empty(config: Any, spec: Model, classifier: bool) -> Any:
    """A model without storage, to learn which class a bare file of weights needs."""
    kind = _architecture(config)
    if classifier:
        images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        kind = getattr(
            transformers, f"AutoModelFor{'Image' if images else 'Sequence'}Classification"
        )
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=spec.trust_code)
        return kind(config)


def reader(spec: Model, model: Any) -> Reader:
    tokenizer = _fetch(transformers.AutoTokenizer, spec)
    # Without its files, a tokenizer is built empty.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{spec.hf} has no tokenizer. Save one there with `save_pretrained`.")
    tokenizer.truncation_side = "right"
    return Reader(tokenizer, context_length(model, tokenizer))


def preprocess(spec: Model) -> Preprocess:
    processor = _fetch(transformers.AutoImageProcessor, spec)

    def resize(image: Any) -> np.ndarray:
        output = processor(
            image.convert("RGB"), do_rescale=False, do_normalize=False, return_tensors="pt"
        )
        if output["pixel_values"].ndim != 4:
            raise InputError(
                f"{spec.hf} splits images of any shape into a varying number of patches. Use a "
                "version of it with a fixed image size."
            )
        return output["pixel_values"][0].float().round().clamp(0, 255).byte().numpy()

    # (pixel * factor - mean) / std, rewritten for pixel / 255.
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ((np.broadcast_to(values, 3) / scale).tolist() for values in (mean, std))
    return Preprocess(resize, mean, std)
