"""Hugging Face models, their tokenizers and their image processors."""

import atexit
import re
import shutil
import tempfile
from importlib.util import find_spec
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
from huggingface_hub.utils import enable_progress_bars
from PIL import Image
from safetensors import SafetensorError
from transformers.activations import NewGELUActivation

from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.models.anatomy import context_length, has_language_head, headless
from layerscope.models.hub import explained
from layerscope.models.preprocess import Preprocess
from layerscope.models.weights import read_weights, require_backbone
from layerscope.settings.sections import Model
from layerscope.storage.checkpoints import damaged
from layerscope.storage.series import Checkpoint

UNUSED = r"pooler\.|mask(ed)?_\w+$"
"""Weights that no layer depends on: a pooler, and what pretraining puts in masked places."""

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
    if has_language_head(config) and "For" not in saved:
        return transformers.AutoModelForCausalLM
    remote = getattr(config, "auto_map", None) or {}
    auto = "AutoModelForCausalLM" if "AutoModelForCausalLM" in remote else "AutoModel"
    return getattr(transformers, saved, None) or getattr(transformers, auto)


def load(spec: Model, checkpoint: Checkpoint, devices: list[torch.device]) -> tuple[Any, bool]:
    """The model, and whether its head holds trained weights. `devices` serve a `device_map`."""
    path = Path(checkpoint.path) if checkpoint.path else None
    is_whole = path and (path / "config.json").exists() and not (spec.ema or spec.weights)
    folder = str(path) if is_whole else checkpoint.repository
    revision = checkpoint.commit or checkpoint.revision or spec.revision
    config = _fetch(transformers.AutoConfig, spec, folder, revision=revision, **spec.args)
    options = {
        "config": config,
        "dtype": getattr(torch, spec.dtype),
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    } | _placement(spec, devices)
    if path and not folder:
        state = read_weights(path, spec)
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
    backbone = [key for key in lacking if key.startswith(prefix) and not re.search(UNUSED, key)]
    require_backbone(path or spec.hf, backbone, [])
    if spec.dtype == "float32" and not spec.device_map:
        _fuse_activations(model)
    return model, bool(prefix) and not lacking


def _fuse_activations(model: torch.nn.Module) -> None:
    """GPT-2 and its kin write out GELU in eight operations, whose results autograd has to keep.

    PyTorch's one operation is the same function. Below float32, it would round differently.
    """
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, torch.nn.GELU("tanh"))


def _placement(spec: Model, devices: list[torch.device]) -> dict[str, Any]:
    """Options that spread a model over this job's GPUs, then the CPU's memory, then the disk."""
    if not spec.device_map:
        return {}
    if not find_spec("accelerate"):
        raise InputError(
            "`model.device_map` needs the `accelerate` package: pip install accelerate"
        )
    from accelerate.utils import get_max_memory

    gpus = [device.index for device in devices if device.type == "cuda"]
    folder = tempfile.mkdtemp(prefix="layerscope-offload-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if isinstance(spec.device_map, dict):  # its numbers count the GPUs that the job was given
        places = {str(i): gpu for i, gpu in enumerate(gpus)} | {"disk": "disk"}
        device_map = {path: places.get(place, "cpu") for path, place in spec.device_map.items()}
        return {"device_map": device_map, "offload_folder": folder}
    free = get_max_memory()
    limits: dict[Any, Any] = {gpu: spec.max_memory.get("gpu", free[gpu]) for gpu in gpus}
    limits["cpu"] = spec.max_memory.get("cpu", free["cpu"])
    return {"device_map": spec.device_map, "max_memory": limits, "offload_folder": folder}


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
    source = {"source": spec.tokenizer, "revision": None} if spec.tokenizer else {}
    tokenizer = _fetch(transformers.AutoTokenizer, spec, **source)
    # Without its files, a tokenizer is built empty.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(
            f"{spec.tokenizer or spec.hf} has no tokenizer. Save one there with `save_pretrained`, "
            "or name one under `model.tokenizer`."
        )
    tokenizer.truncation_side = "right"
    return Reader(tokenizer, context_length(model, tokenizer))


def require_same_inputs(spec: Model, others: list[Checkpoint], text: bool) -> None:
    """The samples of a series are prepared once, as its first model needs them."""
    if spec.tokenizer:
        return
    noise = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)

    def reading(source: str | None, revision: str | None) -> Any:
        if text:
            tokenizer = _fetch(transformers.AutoTokenizer, spec, source, revision=revision)
            ids = tokenizer("Layers, 12 of them.")["input_ids"]
            return ids, sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
        processor = _fetch(transformers.AutoImageProcessor, spec, source, revision=revision)
        return processor(Image.fromarray(noise))["pixel_values"][0].tolist(), []

    example, vocabulary = reading(None, spec.revision)
    for other in others:
        theirs, their_vocabulary = reading(other.repository or other.path, other.commit)
        # Fine-tuning may add tokens at the end of the vocabulary.
        if theirs != example or not all(map(eq, vocabulary, their_vocabulary, strict=False)):
            part = "tokenizer" if text else "image processor"
            raise InputError(
                f"{other.repository or other.path} has another {part} than {spec.hf}, so the two "
                "cannot form a series. Give each its own run, and name both under `compare`."
            )


def preprocess(spec: Model) -> Preprocess:
    """The processor's scaling is read off a black and a white image, and undone for storage."""
    processor = _fetch(transformers.AutoImageProcessor, spec)

    def processed(image: Image.Image) -> np.ndarray:
        pixels = processor(image.convert("RGB"), return_tensors="pt")["pixel_values"]
        if pixels.ndim != 4 or len(pixels) != 1:
            raise InputError(
                f"{spec.hf} splits an image into a varying number of patches. Call its processor "
                "yourself, in a function that `data.python` names."
            )
        return np.asarray(pixels[0].float())

    flat = (processed(Image.new("L", (64, 64), level)) for level in (0, 255))
    black, white = (np.median(pixels, axis=(1, 2)) for pixels in flat)
    span = np.where(white == black, 1, white - black)

    def resize(image: Image.Image) -> np.ndarray:
        levels = (processed(image) - black[:, None, None]) * (255 / span[:, None, None])
        whole = levels.round().clip(0, 255)
        return whole.astype(np.uint8) if np.abs(levels - whole).max() < 1e-2 else levels

    noise = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    tried = [resize(Image.fromarray(each)) for each in (noise, noise[:200], noise[:, :230])]
    one_shape = {(each.shape, each.dtype.name) for each in tried} == {(tried[0].shape, "uint8")}
    return Preprocess(resize, (-black / span).tolist(), (1 / span).tolist(), one_shape=one_shape)
