"""timm models and their preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
from timm.data import (
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)

from layerscope.errors import InputError, unknown
from layerscope.models.hub import explained
from layerscope.models.preprocess import Preprocess
from layerscope.models.weights import read_weights, require_backbone
from layerscope.settings.base import MAX_SIDE
from layerscope.settings.sections import Model


def _name(spec: Model) -> str:
    name = str(spec.timm).removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    return name


def hub_source(spec: Model, loads_weights: bool) -> tuple[str | None, str | None]:
    """The repository and revision that timm would read, if it would read any."""
    name, overlay = _name(spec), spec.args.get("pretrained_cfg_overlay") or {}
    source, location = timm.models.parse_model_name(name)
    if source is None and loads_weights and "pretrained_cfg" not in spec.args:
        try:
            config = timm.models.resolve_pretrained_cfg(name, None, overlay)
        except RuntimeError as error:
            raise InputError(f"timm cannot build {name}: {error}") from None
        source, location = config.hf_hub_id and not config.file and "hf-hub", config.hf_hub_id
    if source != "hf-hub":
        return None, None
    repository, _, revision = location.partition("@")
    return repository, spec.revision or revision or None


def create(spec: Model, pretrained: bool, **extra: Any) -> Any:
    name = _name(spec)
    repository, revision = hub_source(spec, pretrained)
    if repository and revision and ":" in name:
        name = f"hf-hub:{repository}@{revision}"
    elif repository and revision:
        overlay = spec.args.get("pretrained_cfg_overlay") or {}
        loader = timm.models.resolve_pretrained_cfg(name, None, overlay).custom_load
        pinned = {"hf_hub_id": f"{repository}@{revision}", "custom_load": loader}
        extra["pretrained_cfg_overlay"] = overlay | pinned
    if np.max(spec.args.get("img_size", 0)) > MAX_SIDE:
        raise InputError(f"model.args.img_size: the limit is {MAX_SIDE} pixels a side.")
    try:
        with explained(name):
            return timm.create_model(name, pretrained=pretrained, **(spec.args | extra))
    except (TypeError, AssertionError, RuntimeError) as error:
        raise InputError(
            f"timm cannot build {name} with the arguments {spec.args}: {error}"
        ) from None


def load(spec: Model, path: str | None) -> tuple[Any, bool]:
    """The model, and whether its head holds trained weights."""
    if path is None:
        model = create(spec, pretrained=True)
        return model, model.num_classes == model.pretrained_cfg.get("num_classes") != 0
    model = create(spec, pretrained=False)
    state = read_weights(Path(path), spec, model.state_dict().keys())
    heads = model.pretrained_cfg.get("classifier") or ()
    heads = (heads,) if isinstance(heads, str) else tuple(heads)
    own = state.get(f"{heads[0]}.weight") if heads else None
    if own is None or len(own) != model.num_classes:
        model.reset_classifier(0 if own is None else len(own))
    expected, parts = model.state_dict(), {name for name, _ in model.named_children()}
    fitting = {k: v for k, v in state.items() if k in expected and v.shape == expected[k].shape}
    lacking = expected.keys() - fitting.keys()
    in_head = tuple(f"{head}." for head in heads)
    foreign = [
        k
        for k in state.keys() - expected.keys()
        if k.split(".")[0] in parts or k.endswith("_token")
    ]
    require_backbone(
        path, *([k for k in keys if not k.startswith(in_head)] for keys in (lacking, foreign))
    )
    model.load_state_dict(fitting, strict=False)
    return model, own is not None and not lacking


def imagenet_classes(model: Any) -> list[str]:
    """The synsets of a pretrained head, if it is one of ImageNet's."""
    subset = infer_imagenet_subset(model)
    return list(ImageNetInfo(subset).label_names()) if subset else []


def preprocess(spec: Model, model: Any, whole_image: bool) -> Preprocess:
    config = resolve_model_data_config(model)
    channels = spec.args.get("in_chans", config["input_size"][0])
    side = spec.args.get("img_size", config["input_size"][1:])
    size = (side, side) if isinstance(side, int) else tuple(side)
    if channels not in (1, 3):
        raise InputError("model.args.in_chans: images have 1 or 3 channels.")
    crop = spec.crop or (1.0 if whole_image else config["crop_pct"])
    resize = create_transform(
        (channels, *size),
        interpolation=config["interpolation"],
        crop_pct=crop,
        crop_mode=config["crop_mode"],
        normalize=False,
    )
    mean, std = (
        list(values) if len(values) == channels else [float(np.mean(values))] * channels
        for values in (spec.mean or config["mean"], spec.std or config["std"])
    )
    mode = "L" if channels == 1 else "RGB"
    return Preprocess(lambda image: resize(image.convert(mode)).numpy(), mean, std, crop)
