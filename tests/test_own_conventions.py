"""Ways in which researchers write models and batches, against the model's own values."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from hooks import block_values, close, hooked
from own_models import GPT, VOCABULARY, WIDTH, Attention, padded, seeded, texts
from support import read_h5, values
from torch import nn
from torch.nn import functional as F

import layerscope as ls
from layerscope.errors import InputError
from layerscope.models.weights import read_weights
from layerscope.settings.sections import Model

TEXTS = texts(9, 4, 14, 4, 6)


class Branches(nn.Module):
    """The parent adds the residuals, in one of several styles."""

    def __init__(self, style):
        super().__init__()
        self.style, self.tokens = style, nn.Embedding(VOCABULARY, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(
            nn.ModuleList([Attention(True), Attention(True)])
            if style == "pairs"
            else Attention(True)
            for _ in range(3)
        )

    def streams(self, ids, without=None):
        found = [self.tokens(ids)]
        for i, layer in enumerate(self.layers):
            x = found[-1]
            for part in layer if self.style == "pairs" else [layer]:
                x = x + (i != without) * (
                    part(self.norm(x)) / 2 if self.style == "scaled" else part(x)
                )
            found.append(x)
        return found[1:]

    def forward(self, ids, without=None):
        last = self.streams(ids, without)[-1]
        return F.linear(2 * last, self.head.weight) if self.style == "bare" else self.head(last)


@pytest.mark.parametrize("style", ["plain", "pairs", "scaled", "bare"])
@torch.no_grad()
def test_a_residual_that_the_parent_adds(style):
    model, ids = seeded(Branches, style), TEXTS[2]
    found = block_values(ls.capture(model, ids, "last"))
    for x, stream in zip(found, model.streams(ids), strict=True):
        close(x, stream[:, -1])
    whole, *losses = (F.cross_entropy(model(ids, i)[0, :-1], ids[0, 1:]) for i in (None, 0, 1, 2))
    table = ls.measure(model, "redundancy", batches=[ids])
    assert values(table, "loss_change") == pytest.approx(np.array(losses) - whole.item(), abs=1e-5)


def test_the_features_of_a_model_of_fixed_size():
    stages = (
        nn.Sequential(nn.Conv1d(a, b, 3, padding=1), nn.GELU()) for a, b in ((3, 32), (32, 8))
    )
    model = seeded(nn.Sequential, nn.Sequential(*stages), nn.Flatten(), nn.Linear(8 * 32, 2))
    x = torch.randn(4, 3, 32)
    for found, y in zip(
        block_values(ls.capture(model, x)), hooked(model, model[0], x), strict=True
    ):
        close(found, y.mean(2))


class Reader(nn.Module):
    """Attention over the tokens that `embed` makes of the model's arguments."""

    def __init__(self):
        super().__init__()
        self.numbers, self.kinds = nn.Linear(1, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.summary = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.blocks = nn.Sequential(Attention(False), Attention(False))


@pytest.mark.parametrize("order", [1, -1])
def test_tokens_from_two_inputs_in_any_order(order):
    class Table(Reader):
        def forward(self, x_num, x_cat, time):
            tokens = torch.cat([self.numbers(x_num[..., None]), self.kinds(x_cat)], 1)
            return self.blocks(tokens + time[:, None, None])

    model = seeded(Table)
    batch = {"x_num": torch.randn(5, 4), "x_cat": torch.randint(9, (5, 3)), "time": torch.rand(5)}
    found = ls.capture(model, [dict(list(batch.items())[::order])])
    close(found["block_02"], model(**batch).mean(1).detach())


def test_a_class_token_at_the_end():
    class Last(Reader):
        def forward(self, x):
            return self.blocks(torch.cat([self.numbers(x), self.summary.expand(len(x), 1, -1)], 1))

    model, x = seeded(Last), torch.randn(4, 7, 1)
    output = model(x).detach()
    close(ls.capture(model, x, -1)["block_02"], output[:, -1])
    close(ls.capture(model, x, "mean")["block_02"], output[:, :-1].mean(1))


@pytest.mark.parametrize(
    "name, encode",
    [
        (
            "src_key_padding_mask",
            lambda real: torch.zeros(real.shape).masked_fill(~real, -torch.inf),
        ),
        ("src_mask", lambda real: real[:, None]),
        ("mask", lambda real: real[..., None].float()),
        ("lengths", lambda real: real.sum(1)),
        ("attention_mask", lambda real: ~real),
        ("attention_mask", lambda real: (~real)[:, None, None] * -1e9),
    ],
)
@pytest.mark.parametrize("spare", [0, 3])
def test_masks_in_other_forms(name, encode, spare):
    class Masked(GPT):
        def forward(self, idx, **masks):
            return super().forward(idx)

    model, batch = seeded(Masked, causal=False), padded(TEXTS)
    ids, real = (F.pad(x, (0, spare)) for x in (batch["input_ids"], batch["attention_mask"].bool()))
    expected = [hooked(model, model.blocks, x)[2][0].mean(0) for x in TEXTS]
    close(ls.capture(model, [{"idx": ids, name: encode(real)}])["block_03"], torch.stack(expected))


@pytest.mark.parametrize("size", [2, 7, 8])
def test_a_shared_tensor_with_as_many_rows_as_the_batch(here, size):
    class Graph(Reader):
        def forward(self, x, adjacency):
            return self.blocks(self.numbers(torch.einsum("ij,bjk->bik", adjacency, x)) + x)

    nodes = 2 if size == 2 else 8
    model, batch = (
        seeded(Graph),
        {"x": torch.randn(size, nodes, 1), "adjacency": torch.rand(nodes, nodes)},
    )
    expected = model(**batch).mean(1).detach()
    close(ls.capture(model, [batch])["block_02"], expected)
    close(read_h5(ls.Recorder(model, [batch], "acts").record(step=0))["mean"]["block_02"], expected)


def test_padding_that_leaks_into_one_token_in_half_precision():
    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.mix = (
                nn.Embedding(VOCABULARY, WIDTH),
                nn.Conv1d(WIDTH, WIDTH, 3, 1, 1),
            )

        def forward(self, input_ids):
            return self.mix(self.tokens(input_ids).mT)

    model = seeded(Smooth).bfloat16()
    expected = torch.cat([model(x)[..., -1] for x in TEXTS]).float().detach()
    np.testing.assert_allclose(
        ls.capture(model, [padded(TEXTS)], "last")["mix"], expected, atol=0.02
    )


@pytest.mark.parametrize("causal", [False, True])
def test_samples_along_the_second_axis_are_refused(causal):
    class SequenceFirst(GPT):
        def forward(self, idx):
            return super().forward(idx.T)

    with pytest.raises(InputError, match="along the second axis"):
        ls.capture(seeded(SequenceFirst, causal), torch.cat(texts(*[6] * 20)))


def test_a_model_of_fixed_length_keeps_its_left_padding():
    class Fixed(GPT):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids.view(len(input_ids), 14))

    model, batch = seeded(Fixed), padded(TEXTS, left=True)
    output = hooked(model, model.blocks, **batch)[2]
    close(ls.capture(model, [batch], "last")["block_03"], output[:, -1])


def test_a_models_own_train_method_and_buffers_are_restored():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            self.seen += len(x)
            return super().forward(x)

    model = nn.Sequential(Merging(3, 3), nn.Dropout().eval())
    model[0].register_buffer("seen", torch.tensor(0))
    ls.capture(model, torch.randn(4, 3))
    assert (model[0].merged, model[0].seen, model[1].training) == (False, 0, False)


def test_weights_names_the_outermost_key(here):
    first, second = ({"weight": torch.full((1,), value)} for value in (1.0, 2.0))
    torch.save({"model": first, "ema": {"model": second}}, "nested.pt")
    assert read_weights(here / "nested.pt", Model(python="a:b", weights="model"))["weight"] == 1
    torch.save({"q": {"net": first}, "k": {"net": second}}, "two.pt")
    with pytest.raises(InputError, match=r"`q\.net` and `k\.net`"):
        read_weights(here / "two.pt", Model(python="a:b", weights="net"))


def test_a_submodule_called_ema_is_not_an_averaged_copy(here):
    state = {"quantizer.ema.counts": torch.ones(1), "weight": torch.ones(1)}
    torch.save({"model": state, "ema": state}, "vq.pt")
    torch.save(state, "flat.pt")
    for name in ("vq.pt", "flat.pt"):
        assert read_weights(here / name, Model(python="a:b"), state).keys() == state.keys()


Parts = namedtuple("Parts", "hidden residual")


class TwoParts(GPT):
    """Its blocks return `(hidden, residual)`. Or the second is only a by-product."""

    class Block(nn.Module):
        def __init__(self, block, is_split):
            super().__init__()
            self.attention, self.mlp, self.is_split = block.attention, block.mlp, is_split

        def forward(self, hidden, residual):
            if self.is_split:
                residual += hidden
                hidden = residual
            x = hidden + self.attention(hidden)
            return Parts(self.mlp(x), x) if self.is_split else (x + self.mlp(x), x)

    def __init__(self, is_split, call):
        super().__init__()
        self.is_split, self.call = is_split, call
        self.blocks = nn.ModuleList(self.Block(each, is_split) for each in self.blocks)

    def forward(self, idx):
        x = self.tokens(idx) + self.positions(torch.arange(idx.shape[1]))
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x, residual = getattr(block, self.call)(x, residual)
        return self.head(self.norm(x + residual * self.is_split))


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_blocks_that_return_two_tensors_are_read_like_the_plain_model(is_split, call):
    model, plain = seeded(TwoParts, is_split, call), seeded(GPT)
    ids = torch.randint(VOCABULARY, (10, 7), generator=torch.Generator().manual_seed(0))
    found, wanted = ls.capture(model, ids), ls.capture(plain, ids)
    assert list(found) == list(wanted)
    for name in wanted:
        close(found[name], wanted[name])
    for metric in ("redundancy", "pruning"):
        found, wanted = (list(ls.measure(x, metric, batches=ids)["value"]) for x in (model, plain))
        assert found == pytest.approx(wanted, abs=1e-4)
    assert not any(module._forward_hooks for module in model.modules())


def test_one_pair_of_inputs_and_labels_is_one_batch():
    model, ids = seeded(GPT), torch.arange(6 * 9).reshape(6, 9) % VOCABULARY
    assert len(ls.capture(model, (ids[:, :-1], ids[:, 1:]))["embed"]) == 6
    assert ls.capture(model, [ids, torch.arange(6) % 2]).labels == ["0", "1"] * 3
    assert len(ls.capture(model, ids.numpy())["embed"]) == 6
    close(ls.capture(model, ids.split(3))["embed"], ls.capture(model, ids)["embed"])


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda model, x: ls.capture(model, torch.utils.data.TensorDataset(x)), "in a DataLoader"),
        (lambda model, x: ls.measure(model, "optimization", batches=8), "under `settings`"),
        (lambda model, x: ls.capture(model.state_dict(), x), "torch.nn.Module, not OrderedDict"),
        (lambda model, x: ls.capture(model, (x, x.flip(1))), "or two batches"),
        (lambda model, x: ls.capture(model, x, layers=-1), "numbered from 1"),
        (lambda model, x: ls.measure(model, ["cka", "twonn"], batches=x), "one name or one"),
    ],
)
def test_a_newcomers_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(seeded(GPT), torch.arange(24).reshape(4, 6))
