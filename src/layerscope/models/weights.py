"""Reading weight files as training loops write them."""

import hashlib
import pickle
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from layerscope.errors import InputError, unknown
from layerscope.layers import LazyLayers
from layerscope.settings.sections import Model
from layerscope.storage.checkpoints import damaged

type State = dict[str, torch.Tensor]
RAW = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
EMA = ("state_dict_ema", "model_ema", "ema", "ema_state_dict", "ema_model", "model_ema_state_dict")
NOT_A_MODEL = "optim|sched|scaler|rng|loss|callbacks|loops"
WRAPPERS = "module.", "model.", "state_dict.", "backbone."
FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")


def read_weights(path: Path, spec: Model, expected: Collection[str] | None = None) -> State:
    """The weights in a file, without the prefix of any wrapper. `expected` are the model's keys."""
    if (path / "adapter_config.json").exists():
        raise InputError(
            f"{path} holds an adapter, not a model. Merge it (`merge_and_unload`) and save that."
        )
    if path.is_dir():
        path = next(
            (path / name for name in FOLDER_FILES if (path / name).exists()), path / FOLDER_FILES[0]
        )
    content = _read(path, spec.trust_code)
    every = _flattened(content)
    if spec.weights:
        state = _under(path, every, spec.weights)
        if not state:
            raise InputError(f"{path}: {unknown('`model.weights`', spec.weights, _tops(every))}")
    elif spec.ema:
        state = next(filter(None, (_under(path, every, name) for name in EMA)), {})
        if not state:
            raise InputError(f"{path} holds no EMA weights. Remove `ema: true`.")
    else:
        averaged = rf"(({'|'.join(RAW)})\.)?({'|'.join(EMA)})\."
        state = {key: value for key, value in every.items() if not re.match(averaged, key)}
        state = _only_model(path, content, state)
    return _without_prefix(path, state, expected)


def _flattened(content: object, prefix: str = "") -> State:
    """Every tensor in nested dicts, under its keys joined by dots."""
    content = content.state_dict() if isinstance(content, torch.nn.Module) else content
    if isinstance(content, torch.Tensor):
        return {prefix[:-1].replace("_orig_mod.", ""): content}
    items = content.items() if isinstance(content, Mapping) else ()
    return {k: v for key, inner in items for k, v in _flattened(inner, f"{prefix}{key}.").items()}


def _under(path: Path, state: State, name: str) -> State:
    """The weights under the outermost key of this name."""
    found: dict[str, State] = defaultdict(dict)
    for key, value in state.items():
        outer, matches, rest = f".{key}".partition(f".{name}.")
        if matches:
            found[outer][rest] = value
    depth = min((outer.count(".") for outer in found), default=0)
    outermost = [outer for outer in found if outer.count(".") == depth]
    if len(outermost) > 1:
        raise _several_models(path, (f"{outer[1:]}.{name}" for outer in outermost))
    return found[outermost[0]] if outermost else {}


def _tops(state: State) -> list[str]:
    return list(dict.fromkeys(key.split(".")[0] for key in state))


def _only_model(path: Path, content: Mapping[str, object], state: State) -> State:
    """A training loop saves its model beside the optimiser, and maybe beside a second model."""
    nested = [
        top
        for top in _tops(state)
        if isinstance(content.get(top), Mapping | torch.nn.Module)
        and not re.search(NOT_A_MODEL, top)
    ]
    if usual := next((name for name in RAW if name in nested), None):
        nested = [usual]
    if len(nested) > 1:
        raise _several_models(path, nested)
    start = f"{nested[0]}." if nested else ""
    if not (state := {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}):
        raise InputError(f"{path} holds no weights.")
    return state


def _several_models(path: Path, names: Iterable[str]) -> InputError:
    listed = " and ".join(f"`{name}`" for name in names)
    return InputError(f"{path} holds several models: {listed}. Name one under `model.weights`.")


def _without_prefix(path: Path, state: State, expected: Collection[str] | None) -> State:
    """The prefix is the one under which most of the model's keys stand.

    If those are not known, it is that of a usual wrapper. Most keys then have it, and the others
    may be a loss's or a metric's own.
    """
    if expected is None:
        wrappers = (p for p in WRAPPERS if _wraps(p, state))
        if not (prefix := next(wrappers, None)):
            return state
        return _without_prefix(path, {k.removeprefix(prefix): v for k, v in state.items()}, None)
    starts = ((key, i) for key in state for i in range(len(key)) if not i or key[i - 1] == ".")
    fits = Counter(key[:i] for key, i in starts if key[i:] in expected)
    most = max(fits.values(), default=0)
    best = [prefix for prefix, count in fits.items() if count == most] or [""]
    if len(best) > 1 and "" not in best and most > len(expected) / 2:
        raise _several_models(path, (prefix.rstrip(".") for prefix in best))
    prefix = min(best, key=len)
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _wraps(prefix: str, state: State) -> bool:
    """A detector's own `backbone` stands beside its other parts, and a wrapper's beside a head."""
    if prefix == "backbone." and not all(re.match("backbone|.*head", top) for top in _tops(state)):
        return False
    return 2 * sum(key.startswith(prefix) for key in state) > len(state)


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


def model_hash(model: torch.nn.Module) -> str:
    """`weights_hash` of a model. Weights that accelerate has offloaded are fetched one by one."""
    state = model.state_dict()

    def fetched(name: str) -> torch.Tensor:
        if not state[name].is_meta:
            return state[name]
        from accelerate.utils import align_module_device

        path, _, own = name.rpartition(".")
        with align_module_device(module := model.get_submodule(path), "cpu"):
            return getattr(module, own).detach()

    return weights_hash(LazyLayers(list(state), fetched))


def weights_hash(state: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(
            state[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
