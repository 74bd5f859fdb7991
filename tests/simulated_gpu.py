"""A stand-in for a GPU. It computes on the CPU, but refuses what a real device would refuse.

A storage is marked as being on the device. Tensors with such a storage report that device, cannot
meet CPU tensors or become NumPy arrays, and on MPS cannot be float64.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it inspects the functions that are replaced below
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

MAY_MIX = {
    "__set__",
    "__setitem__",
    "copy_",
    "expand_as",
    "view_as",
    "_has_compatible_shallow_copy_type",
}
FREE_BYTES = 8 * 10**9


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "simulated", False)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class SimulatedDevice(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.calls = torch.device(kind, 0), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *args, **kwargs)
        if name in ("_parse_to", "device", "untyped_storage"):
            return func(*args, **kwargs)
        tensors, wanted = tensors_in(args, kwargs), kwargs.get("device")
        placed = any(map(is_on_device, tensors))
        if placed and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a {self.device} tensor to numpy")
        if wanted is not None:
            placed = torch.device(wanted).type == self.device.type
            result = func(*args, **kwargs | {"device": "cpu"} if placed else kwargs)
            # It may share the memory of a NumPy array or of a tensor elsewhere.
            return self.mark(result.clone() if is_on_device(result) != placed else result, placed)
        on_host = [each for each in tensors if each.ndim and not is_on_device(each)]
        indexes = name == "__getitem__" and is_on_device(args[0])
        if placed and on_host and not (indexes or name in MAY_MIX):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        self.calls += placed
        return self.mark(func(*args, **kwargs), placed and name != "copy_")

    def attribute(self, getter, tensor):
        name, placed = getattr(getter.__self__, "__name__", ""), is_on_device(tensor)
        facts = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return facts[name] if placed and name in facts else self.mark(getter(tensor), placed)

    def move(self, name, tensor, *args, **kwargs):
        others = tensors_in(args)
        if others:
            placed, dtype = is_on_device(others[0]), others[0].dtype
        else:
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = (
                torch._C._nn._parse_to(*args, **kwargs)
                if name == "to"
                else (torch.device(name), None)
            )
            if device and device.type == "meta":
                return tensor.to("meta")
            placed = is_on_device(tensor) if device is None else device.type == self.device.type
            tensor = self.mark(tensor.clone(), is_on_device(tensor)) if copy else tensor
        return self.mark(
            tensor.to(dtype or tensor.dtype, copy=placed != is_on_device(tensor)), placed
        )

    def mark(self, result, placed):
        def one(value):
            if placed and isinstance(value, torch.Tensor):
                if self.device.type == "mps" and value.dtype == torch.float64:
                    raise TypeError("MPS does not support float64")
                value.untyped_storage().simulated = True

        tree_map(one, result)
        return result


@contextmanager
def simulated(kind):
    replacements = {
        "cuda.is_available": lambda: kind == "cuda",
        "cuda.is_initialized": lambda: kind == "cuda",
        "cuda.device_count": lambda: 1,
        "cuda.set_device": lambda _: None,
        "cuda.get_device_properties": lambda _: SimpleNamespace(uuid="simulated"),
        "cuda.mem_get_info": lambda _=None: (FREE_BYTES, FREE_BYTES),
        "cuda.get_rng_state": lambda _: None,
        "cuda.set_rng_state": lambda *_: None,
        "cuda.manual_seed_all": lambda _: None,
        "cuda.is_bf16_supported": lambda **_: True,
        "cuda.is_current_stream_capturing": lambda: False,
        "accelerator.is_available": lambda: False,
        "backends.mps.is_available": lambda: kind == "mps",
        "Tensor.pin_memory": lambda tensor: tensor,
    }
    with pytest.MonkeyPatch.context() as patch, SimulatedDevice(kind) as device:
        for name, replacement in replacements.items():
            patch.setattr(f"torch.{name}", replacement)
        yield device
