"""Faster float32 products for a model's linear layers, at full precision.

PyTorch sends these products to MKL, which uses half the vector width of an AMD processor with
AVX-512. There they go to oneDNN, through the operator that `torch.compile` uses. The choice depends
only on the processor and the shapes, so a rerun gives the same bits.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 2**15
LEAST_MULTIPLICATIONS = 2**22
"""Below either size, a call of oneDNN costs more than it saves."""


@cache
def onednn_is_faster() -> bool:
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )


def fast_products(module: nn.Module) -> AbstractContextManager[Any]:
    """A context for passes through this module. It changes neither the module nor any setting."""
    sizes = (w.numel() for w in module.parameters() if w.is_cpu and not nn.parameter.is_lazy(w))
    gains = onednn_is_faster() and any(size >= LEAST_WEIGHTS for size in sizes)
    return _Redirect() if gains else nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster route."""
    if not _suits_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _onednn(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        onednn_is_faster()
        and all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias)))
        and weight.ndim == 2
        and x.ndim >= 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and weight.numel() >= LEAST_WEIGHTS
        and x.numel() * len(weight) >= LEAST_MULTIPLICATIONS
        and bool(torch.backends.mkldnn.enabled)
        and not _is_transformed()
    )


def _is_transformed() -> bool:
    """Autocast, `vmap`, forward-mode derivatives and gradient checkpointing all rely on PyTorch's
    own product."""
    return (
        torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )


def _is_plain(x: Any) -> bool:
    """A subclass, such as a quantised weight, defines its own product."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The operator has fast kernels for these two layouts only, and ignores the strides of a bias.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """The operator has no derivative. These are products again, so they have their own too."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The input of a frozen layer is not needed, so the model may change it in place.
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return _onednn(x, weight, bias).detach()  # autograd forbids changing a view in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = context.saved_tensors, context.needs_input_grad
        by_row = gradient.flatten(0, -2)
        return (
            linear(gradient, weight.T) if needed[0] else None,
            _summed_over_rows(by_row, x.flatten(0, -2), like=weight) if needed[1] else None,
            by_row.sum(0) if needed[2] else None,
        )


def is_fast_product(node: Any) -> bool:
    """Whether this node of autograd's graph is a product that was sent to oneDNN."""
    return getattr(node, "_forward_cls", None) is _Linear


def _summed_over_rows(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`a.T @ b`, laid out in memory as `like` is, so that adding the two needs no transposing."""
    return linear(a.T, b.T) if like.is_contiguous() else linear(b.T, a.T).T


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        if func is F.linear:
            return linear(*args)
        if func is torch.addmm and args[0].ndim == 1:  # as in GPT-2
            bias, x, weight = args
            if x.ndim == weight.ndim == 2 and _suits_onednn(x, weight.T, bias):
                return linear(x, weight.T, bias)
        return func(*args)
