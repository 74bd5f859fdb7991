"""Which loss the metrics that run a model use, against that loss computed by hand."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from own_models import GPT, VOCABULARY, seeded
from support import run_stages, small_llama, values
from torch import nn
from torch.nn import functional as F

import layerscope as ls
from layerscope.errors import InputError

IDS, TARGETS = torch.randint(3, VOCABULARY, (2, 12, 9), generator=torch.Generator().manual_seed(0))
OWN_HEAD = "loss of the model's own head"
CLASSIFIER = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)))

def batches():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    return x, x.argmax(1)
"""


def loss_of(model, batches, **options):
    rows = ls.measure(model, "redundancy", batches=batches, **options).query("statistic == 'loss'")
    return rows["value"].item(), rows["note"].item()


def by_hand(logits, targets):
    pairs = zip(logits.detach(), targets, strict=True)
    losses = [F.cross_entropy(*pair) for pair in pairs if pair[1].max() >= 0]
    return pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("ignored", [-100, -1])
def test_each_token_is_scored_on_its_own_label(last_only, ignored):
    left_out = (TARGETS % 3 == 0) | (torch.arange(12) == 4)[:, None]
    batch = IDS, TARGETS.masked_fill(left_out, ignored)
    found = loss_of(seeded(GPT, last_only=last_only), [batch])
    wanted = by_hand(seeded(GPT)(IDS)[0], TARGETS.masked_fill(left_out, -100))
    assert found == (wanted, "loss on the tokens' labels")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("prompt", [0, 3])
def test_labels_as_transformers_takes_them_give_its_own_loss(side, prompt):
    model, texts = small_llama(), [ids[: 5 + row % 4] for row, ids in enumerate(IDS)]
    labels = [text.masked_fill(torch.arange(len(text)) < prompt, -100) for text in texts]
    ids, padded = (
        nn.utils.rnn.pad_sequence(each, True, padding, side)
        for each, padding in ((texts, 0), (labels, -100))
    )
    loss, note = loss_of(model, {"input_ids": ids, "attention_mask": ids > 0, "labels": padded})
    own = [model(x[None], labels=y[None]).loss.item() for x, y in zip(texts, labels, strict=True)]
    assert loss == pytest.approx(np.mean(own), rel=1e-5)
    assert (note == "next-token loss") == (prompt == 0)


def test_a_hub_models_head_is_scored_only_on_next_tokens():
    model = small_llama()
    wanted = by_hand(model(IDS).logits[:, :-1], IDS[:, 1:])
    assert loss_of(model, [(IDS, TARGETS % 5)]) == (wanted, "next-token loss")
    assert loss_of(model, [(IDS[:, :-1], IDS[:, 1:])])[0] == wanted
    labels = IDS.clone()
    labels[:, -1] = 2
    assert loss_of(model, [(IDS, labels)])[0] == by_hand(model(IDS).logits[:, :-1], labels[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_probabilities_in_half_precision_give_the_loss_of_their_logits(dtype):
    model = seeded(GPT, vocabulary=20_000).to(dtype)
    wanted = loss_of(model, IDS)[0]
    model.head.register_forward_hook(lambda _, __, logits: logits.softmax(-1).float())
    assert loss_of(model, IDS)[0] == pytest.approx(wanted, abs=0.01)


def test_a_label_beyond_the_head_is_refused():
    with pytest.raises(InputError, match="30 outputs do not cover the label"):
        loss_of(seeded(GPT), [(IDS, TARGETS + 20)])


def test_the_workflow_keeps_the_labels_of_tokens(here):
    Path("tokens.py").write_text(
        "import torch\nfrom own_models import GPT, seeded\ndef build():\n    return seeded(GPT)\n"
        f"def batches():\n    return [[*torch.tensor({[IDS.tolist(), TARGETS.tolist()]})]]"
    )
    run = {"model": {"python": "tokens:build"}, "data": {"python": "tokens:batches"}}
    table = ls.load(run_stages(run | {"metrics": ["redundancy"]}).folder)["redundancy"]
    assert values(table, "loss").item() == by_hand(seeded(GPT)(IDS)[0], TARGETS)


@pytest.fixture
def classifier():
    """A model that is untrained and then always right, and its batch."""
    exec(CLASSIFIER, names := {})
    series = {step: names["build"]() for step in (0, 1)}
    for linear, _ in series[1]:
        linear.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    return series, names["batches"]()


def test_a_series_has_one_loss_though_it_starts_untrained(here, classifier):
    series, (x, y) = classifier
    Path("classifier.py").write_text(CLASSIFIER)
    for step, model in series.items():
        torch.save(model.state_dict(), f"step_{step}.pt")
    run = {
        "model": {"python": "classifier:build", "checkpoints": "step_*.pt"},
        "data": {"python": "classifier:batches"},
        "metrics": ["redundancy"],
        "redundancy": {"checkpoints": "all"},
    }
    wanted = [F.cross_entropy(model(x), y).item() for model in series.values()]
    for table in (
        ls.measure(series, "redundancy", batches=(x, y), checkpoints="all"),
        ls.load(run_stages(run).folder)["redundancy"],
    ):
        assert values(table, "loss", note=OWN_HEAD) == pytest.approx(wanted, rel=1e-5)


def test_a_series_that_ends_with_wrong_answers_has_a_new_head_throughout(classifier):
    series, batch = classifier
    backwards = {0: series[1], 1: series[0]}
    table = ls.measure(backwards, "redundancy", batches=batch, checkpoints="all", samples=20)
    assert table.query("statistic == 'loss'")["note"].str.contains("linear head").sum() == 2


@pytest.mark.parametrize(
    "ending",
    [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
        lambda x: {"features": 2 * x, "logits": x},
    ],
)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_every_form_of_the_output_and_the_labels_gives_one_loss(classifier, ending, shape):
    (_, model), (x, y) = classifier[0].values(), classifier[1]
    wanted = pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-5)
    model.register_forward_hook(lambda _, __, output: ending(output))
    assert loss_of(model, (x, y.reshape(shape))) == (wanted, OWN_HEAD)


def test_named_classes_may_be_given_by_their_numbers():
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 2, "n_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.DistilBertConfig(**sizes, id2label={0: "bad", 1: "good"})
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.classifier.bias.data -= model(IDS).logits.detach().mean(0)
    logits = model(IDS).logits.detach()
    wanted = pytest.approx(F.cross_entropy(logits, logits.argmax(1)).item(), rel=1e-5)
    assert loss_of(model, {"input_ids": IDS, "labels": logits.argmax(1)}) == (wanted, OWN_HEAD)


@pytest.mark.parametrize(
    "ending, labels, options, message",
    [
        (lambda x: x[:, 0], lambda y: y % 2, {"classes": [0, 1]}, "one output for each of the 2"),
        (lambda x: x, lambda y: y, {"classes": 3}, "must list the label of each output"),
        (lambda x: x, F.one_hot, {}, "one class label for each sample"),
        (lambda x: x, lambda y: torch.arange(40) / 7, {}, "targets of a regression"),
    ],
)
def test_labels_that_give_no_loss_are_explained(classifier, ending, labels, options, message):
    (_, model), (x, y) = classifier[0].values(), classifier[1]
    model.register_forward_hook(lambda _, __, output: ending(output))
    with pytest.raises(InputError, match=message):
        loss_of(model, (x, labels(y)), **options)


@pytest.mark.parametrize("metric", ["redundancy", "attention"])
def test_padding_without_a_mask_gets_a_notice_in_any_batch(metric):
    with pytest.warns(UserWarning, match="no mask"):
        ls.measure(seeded(GPT), metric, batches=[IDS, IDS * (torch.arange(9) < 4)])
