"""The oneDNN route, which every processor can take, against PyTorch's own products."""

import numpy as np
import pytest
import torch
import transformers
from support import small_llama, tiny_vit
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import layerscope as ls
from layerscope.models import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
WIDTH = 256


@pytest.fixture(autouse=True)
def routed(monkeypatch):
    """The products that went to oneDNN."""
    calls, onednn = [], products._onednn
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_onednn", lambda *given: calls.append(1) or onednn(*given))
    torch.manual_seed(0)
    return calls


def assert_close(found, wanted):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    assert (found - wanted).norm() <= 1e-5 * wanted.norm()


LAYOUTS = {
    "contiguous": lambda *shape: torch.randn(shape),
    "transposed": lambda *shape: torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    "strided": lambda *shape: torch.randn(*shape, 2)[..., 1],
    "expanded": lambda *shape: torch.randn(1, *shape[1:]).expand(shape),
    "offset": lambda *shape: torch.randn(2, *shape)[1],
}


@pytest.mark.parametrize("of_input", LAYOUTS)
@pytest.mark.parametrize("of_weights", LAYOUTS)
@pytest.mark.parametrize("rows", [(200,), (4, 50), (2, 5, 20)])
def test_every_memory_layout_gives_the_same_product(of_input, of_weights, rows, routed):
    x, make = LAYOUTS[of_input](*rows, WIDTH), LAYOUTS[of_weights]
    weight, bias = make(300, WIDTH), make(300)
    assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))
    assert routed


@pytest.mark.parametrize("of_weights", ["contiguous", "transposed"])
def test_first_and_second_derivatives(of_weights, routed):
    given = torch.randn(4, 50, WIDTH), LAYOUTS[of_weights](300, WIDTH) / 16, torch.randn(300)
    given = [each.requires_grad_() for each in given]
    direction = [torch.randn_like(each) for each in given]

    def derivatives(linear):
        loss = linear(*given).mul_(0.5).tanh().square().sum()
        first = torch.autograd.grad(loss, given, create_graph=True)
        return *first, *torch.autograd.grad(first, given, direction)

    for found, wanted in zip(derivatives(products.linear), derivatives(F.linear), strict=True):
        assert_close(found, wanted)
    assert len(routed) > 3


def test_optimization_finds_the_same_curvature_by_either_route(routed, monkeypatch):
    model, batch = gpt2(transformers.GPT2LMHeadModel), torch.randint(50, (8, 17))
    settings = {"batches": 2, "eigenvalues": 1, "steps": 2, "grid": 3}
    found = ls.measure(model, "optimization", batches=[batch], settings=settings)
    assert routed
    monkeypatch.setattr(products, "onednn_is_faster", lambda: False)
    wanted = ls.measure(model, "optimization", batches=[batch], settings=settings)
    assert found["value"].tolist() == pytest.approx(wanted["value"].tolist(), rel=1e-3, abs=1e-4)


def test_the_input_of_a_frozen_layer_may_change_in_place(routed):
    x, weight = torch.randn(200, WIDTH, requires_grad=True), torch.randn(WIDTH, WIDTH)
    hidden = x.clone()
    hidden += products.linear(hidden, weight)
    hidden.sum().backward()
    assert routed
    assert_close(x.grad, (1 + weight.sum(0)).expand_as(x))


def test_a_lazy_layer_is_measured():
    model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 4))
    assert ls.capture(model, [torch.randn(6, 5)], layers=["0"])["0"].shape == (6, 8)


def gpt2(kind=transformers.GPT2Model):
    config = transformers.GPT2Config(vocab_size=50, n_embd=WIDTH, n_layer=2, n_head=4)
    return kind(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_vit(embed_dim=WIDTH),
        lambda: small_llama(hidden_size=WIDTH, intermediate_size=WIDTH),
        gpt2,
    ],
)
def test_activations_match_the_plain_pass_and_repeat_exactly(build, routed, monkeypatch):
    model = build()
    is_text = isinstance(model, transformers.PreTrainedModel)
    batches = [torch.randint(50, (16, 17)) if is_text else torch.randn(16, 3, 16, 16)]
    first, second = (ls.capture(model, batches) for _ in range(2))
    assert routed
    routed.clear()
    monkeypatch.setattr(products, "onednn_is_faster", lambda: False)
    plain = ls.capture(model, batches)
    assert not routed
    for name, wanted in plain.items():
        assert np.array_equal(first[name], second[name])
        assert np.linalg.norm(first[name] - wanted) <= 1e-5 * np.linalg.norm(wanted)


class Doubling(torch.Tensor):
    """A weight with a product of its own, as a quantised one has."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is F.linear else result


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x)


def with_onednn_off(layer, x):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return layer(x)


def checkpointed_gradient(layer, x):
    x = torch.cat([x, x])[:WIDTH].requires_grad_()  # with square inputs, a mix-up raises no error
    return torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).square().sum(), x)[0]


@torch.no_grad()
def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer.double()(x.double()),
        lambda layer, x: layer(x[:1]),
        lambda layer, x: F.linear(x, layer.weight.as_subclass(Doubling)),
        lambda layer, x: F.linear(x, layer.weight, torch.ones(1)),
        lambda layer, x: torch.addmm(x, x, layer.weight),
        lambda layer, x: torch.addmm(layer.bias, x, layer.weight, alpha=2),
        lambda layer, x: torch.vmap(layer)(x.expand(2, -1, -1)),
        checkpointed_gradient,
        tangent,
        under_autocast,
        with_onednn_off,
    ],
)
def test_any_other_product_is_left_to_pytorch(call, routed):
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(200, WIDTH)
    with products.fast_products(layer):
        found = call(layer, x)
    assert_close(found, call(layer, x))
    assert not routed


def test_a_model_can_be_compiled_as_one_graph():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(200, WIDTH)
    with products.fast_products(layer):
        found = torch.compile(layer, fullgraph=True, backend="eager")(x)
    assert_close(found, layer(x))
