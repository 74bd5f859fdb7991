"""Reading weight files as training loops write them."""

import hashlib
import pickle
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from layerscope.errors import InputError
from layerscope.storage.checkpoints import damaged

State = dict[str, torch.Tensor]
RAW = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
EMA = ("state_dict_ema", "model_ema", "ema", "ema_state_dict", "ema_model", "model_ema_state_dict")
FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")


def read_weights(path: Path, ema: bool, trust_code: bool) -> State:
    if (path / "adapter_config.json").exists():
        raise InputError(
            f"{path} holds an adapter, not a model. Merge it (`merge_and_unload`) and save that."
        )
    if path.is_dir():
        path = next(
            (path / name for name in FOLDER_FILES if (path / name).exists()), path / FOLDER_FILES[0]
        )
    content: Any = _read(path, trust_code)
    if ema:
        averaged = [content[key] for key in EMA if content.get(key) is not None]
        inline = {
            k.split(".", 1)[1]: v for k, v in _unwrap(content).items() if k.split(".")[0] in EMA
        }
        if not (averaged or inline):
            raise InputError(f"{path} holds no EMA weights. Remove `ema: true`.")
        content = averaged[0] if averaged else inline
    state = {
        key.replace("_orig_mod.", ""): value
        for key, value in _unwrap(content).items()
        if key.split(".")[0] not in EMA
    }
    if not state:
        raise InputError(f"{path} holds no weights, at its top or under {', '.join(RAW)}.")
    # A wrapper's prefix is on most keys; the rest may be a loss's or a metric's own.
    while prefix := next(
        (p for p in ("module.", "model.") if 2 * sum(k.startswith(p) for k in state) > len(state)),
        None,
    ):
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _read(path: Path, trust_code: bool) -> Mapping[str, object]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=not trust_code)
    except (
        OSError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
        SafetensorError,
        pickle.UnpicklingError,
    ) as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} is a pickle that runs its own code. If you trust it, set "
                "`model.trust_code: true`."
            ) from None
        raise damaged(path, error) from None
    content = content.state_dict() if isinstance(content, torch.nn.Module) else content
    return content if isinstance(content, Mapping) else {}


def _unwrap(content: object) -> State:
    content = content.state_dict() if isinstance(content, torch.nn.Module) else content
    if not isinstance(content, Mapping):
        return {}
    for key in RAW:
        if isinstance(content.get(key), Mapping | torch.nn.Module):
            return _unwrap(content[key])
    return {str(key): value for key, value in content.items() if isinstance(value, torch.Tensor)}


def require_backbone(source: object, missing: list[str], foreign: list[str]) -> None:
    for keys, fault in (
        (missing, "are missing or have another shape"),
        (foreign, "are not the model's"),
    ):
        if keys:
            raise InputError(
                f"in {source}, {len(keys)} backbone weights {fault}, such as `{sorted(keys)[0]}`. "
                "Check that `model` and its `args` describe the model that was saved."
            )


def weights_hash(state: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(
            state[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
