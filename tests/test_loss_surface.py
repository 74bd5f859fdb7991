"""Products with the Hessian, against PyTorch's forward-mode derivative of a plain loss."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from own_models import GPT, seeded
from support import small_llama, tiny_vit, values
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import layerscope as ls
from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.metrics.interface.view import row
from layerscope.metrics.model import optimization
from layerscope.models import loss_surface, objective
from layerscope.models.loading import Loaded
from layerscope.models.measured_model import MeasuredModel

LENGTHS = [40, 3, 5, 38, 4, 2, 6, 3]
TEXTS = [np.random.default_rng(i).integers(3, 50, size).tolist() for i, size in enumerate(LENGTHS)]


@pytest.fixture(params=[1024, 50], ids=["one kept graph", "a graph for each product"])
def measured(request, monkeypatch):
    monkeypatch.setattr(loss_surface, "TOKENS_PER_BATCH", request.param)
    model = small_llama(tie_word_embeddings=True, initializer_range=0.2).eval()
    model.unused = torch.nn.Parameter(torch.ones(3))
    samples = Samples(list("abcdefgh"), None, tokens=TEXTS)
    return MeasuredModel(lambda: Loaded(model, True, [], False), samples, None)


def hessian_times(model, texts, vector):
    named = {name: each.detach() for name, each in model.named_parameters()}

    def loss(flat):
        pieces = zip(named.items(), flat.split([p.numel() for p in named.values()]), strict=True)
        state = {name: piece.view_as(p) for (name, p), piece in pieces}
        return sum(
            F.cross_entropy(torch.func.functional_call(model, state, x[None]).logits[0, :-1], x[1:])
            for x in map(torch.tensor, texts)
        ) / len(texts)

    with sdpa_kernel(SDPBackend.MATH):
        point = torch.cat([each.flatten() for each in named.values()])
        return torch.func.jvp(torch.func.grad(loss), (point,), (vector,))[1]


def test_repeated_products_with_tied_and_unused_weights(measured):
    surface, model = loss_surface.Surface(measured, 8, 2), measured.loaded.module
    add_product = surface.hessian(surface.whole)
    for vector in torch.randn(3, sum(surface.sizes), generator=torch.Generator().manual_seed(0)):
        add_product(vector, found := surface.zeros())
        wanted = hessian_times(model, TEXTS, vector)
        assert (found - wanted).norm() < 1e-4 * wanted.norm()
    assert all(each.grad is None and not each._backward_hooks for each in model.parameters())


def test_a_sparse_embedding_has_the_product_of_a_dense_one(measured):
    surface, found = loss_surface.Surface(measured, 8, 2), []
    model, vector = measured.loaded.module, torch.ones(sum(surface.sizes))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for model.model.embed_tokens.sparse in (False, True):
        found.append(surface.zeros())
        surface.hessian(surface.whole)(vector, found[-1])
    assert (found[0] - found[1]).norm() < 1e-5 * found[0].norm()


def test_each_eigenvalues_interval_is_its_spread_over_the_batches(measured, monkeypatch):
    vectors, curvatures = [], loss_surface.Surface.curvatures

    def watched(self, each, part):
        vectors[:] = [vector.clone() for vector in each]
        return curvatures(self, vectors, part)

    monkeypatch.setattr(loss_surface.Surface, "curvatures", watched)
    rows = list(optimization.hessian(loss_surface.Surface(measured, 8, 2), 2, 2, 3))
    assert len(vectors) == 2
    for vector, found in zip(vectors, rows, strict=False):
        a, b = (
            float(vector @ hessian_times(measured.loaded.module, half, vector))
            for half in (TEXTS[:4], TEXTS[4:])
        )
        assert found["value"] == pytest.approx((a + b) / 2, rel=1e-3)
        student = 12.706  # the 97.5% quantile at one degree of freedom
        assert found["high"] - found["value"] == pytest.approx(student * abs(a - b) / 2, rel=1e-2)


def graphs_built_again(measured, monkeypatch):
    """How many graphs a second product builds."""
    surface, built = loss_surface.Surface(measured, 8, 2), []
    add_product, build = surface.hessian(surface.whole), surface._gradient_graph
    add_product(surface.zeros(), surface.zeros())
    monkeypatch.setattr(surface, "_gradient_graph", lambda *given: built.append(1) or build(*given))
    add_product(surface.zeros(), surface.zeros())
    return len(built)


def test_a_graph_is_kept_only_within_every_limit_on_a_batch(measured, monkeypatch):
    fits = sum(LENGTHS) <= loss_surface.TOKENS_PER_BATCH
    assert (graphs_built_again(measured, monkeypatch) == 0) == fits
    assert graphs_built_again(replace(measured, batch_size=1), monkeypatch) == len(TEXTS)
    monkeypatch.setattr(objective, "MOST_LOGITS", 50 * 60)
    assert graphs_built_again(measured, monkeypatch)


def test_the_texts_of_an_own_model_count_by_their_whole_length(monkeypatch):
    def measure(measured, **_):
        yield row("graphs", graphs_built_again(measured, monkeypatch))

    monkeypatch.setattr(loss_surface, "TOKENS_PER_BATCH", 100)
    monkeypatch.setattr(optimization, "measure", measure)
    table = ls.measure(seeded(GPT), "optimization", batches=[torch.randint(3, 20, (8, 16))])
    assert values(table, "graphs") == 2


def eigenvalue(model):
    batch = (
        torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0)),
        torch.arange(8) % 3,
    )
    settings = {"classes": [0, 1, 2], "eigenvalues": 1, "steps": 2, "grid": 3}
    return values(
        ls.measure(model, "optimization", batches=[batch], **settings), "hessian_eigenvalue"
    )


def test_gradient_checkpointing_changes_nothing():
    wanted = eigenvalue(model := tiny_vit())
    model.set_grad_checkpointing(True)
    assert eigenvalue(model) == pytest.approx(wanted, rel=1e-4)


def sine_kernel(keep, backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            keep(context, x)
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def beside_a_residual_path(function, checkpointing=False):
    model = tiny_vit()
    model.set_grad_checkpointing(checkpointing)
    model.blocks[1].norm2.register_forward_hook(lambda _, __, x: function(x))
    return model


def save_input(context, x):
    context.save_for_backward(x)


def by_the_chain_rule(context, gradient):
    return gradient * context.saved_tensors[0].cos()


INCOMPLETE = {
    "marked as such": (save_input, torch.autograd.function.once_differentiable(by_the_chain_rule)),
    "outside autograd": (save_input, torch.no_grad()(by_the_chain_rule)),
    "a detached input": (save_input, lambda kept, g: g * kept.saved_tensors[0].detach().cos()),
    "a detached gradient": (save_input, lambda kept, g: by_the_chain_rule(kept, g.detach())),
    "a saved slope": (
        lambda kept, x: kept.save_for_backward(x.cos()),
        lambda kept, g: g * kept.saved_tensors[0],
    ),
    "a slope in NumPy, among the attributes": (
        lambda kept, x: setattr(kept, "slopes", [x.cos().numpy()]),
        lambda kept, g: g * torch.from_numpy(kept.slopes[0]),
    ),
}


@pytest.mark.parametrize("kind", INCOMPLETE)
def test_a_kernel_without_a_second_derivative_is_refused(kind):
    with pytest.raises(InputError, match="the kernel Sine has no second derivative"):
        eigenvalue(beside_a_residual_path(sine_kernel(*INCOMPLETE[kind])))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_kernel_with_one_gives_the_hessian_of_the_plain_operation(checkpointing):
    model = beside_a_residual_path(sine_kernel(save_input, by_the_chain_rule), checkpointing)
    model.head.register_full_backward_hook(lambda *_: None)  # torch makes a kernel of this too
    wanted = eigenvalue(beside_a_residual_path(torch.sin))
    assert eigenvalue(model) == pytest.approx(wanted, rel=1e-4)


def test_a_hook_that_detaches_a_weights_gradient_is_refused():
    model = tiny_vit()
    model.head.bias.register_hook(torch.Tensor.detach)
    with pytest.raises(InputError, match="part of the model has no second derivative"):
        eigenvalue(model)


def test_an_operation_that_torch_cannot_differentiate_twice_is_named():
    with pytest.raises(InputError, match="no derivative of aten::hardsigmoid"):
        eigenvalue(beside_a_residual_path(F.hardsigmoid))
