"""`measure` gives the workflow's rows for every metric, and every metric passes common checks."""

from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import reference
import timm
import torch
import transformers
from PIL import Image
from support import (
    SMOLLM,
    TEXTS,
    TINY,
    image_folder,
    run_study,
    small_llama,
    stored,
    text_table,
    tiny_vit,
    values,
)
from torch.utils.data import DataLoader, TensorDataset

import layerscope as ls
from layerscope.metrics.interface.catalog import METRICS

CLASSES = ["zero", "one", "two"]
SETTINGS = {
    "svcca": {"max_components": 3},
    "pwcca": {"max_components": 3},
    "tsne": {"layers": ["block_02"]},
    "optimization": {"samples": 8, "batches": 2, "grid": 3, "steps": 3, "eigenvalues": 1},
}
PROMPTS = {
    "task": {"task": "modular", "range": [1, 40], "held_out": 2},
    "concepts": {"concepts": "weekdays"},
}
OFFERED = [name for name in METRICS if name != "training"]
OF_ARRAYS = [
    n for n in OFFERED if METRICS[n].kind in ("layers", "pairs", "series") and n != "controls"
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Every metric through the workflow's jobs, with the models and inputs that it used."""
    folder = tmp_path_factory.mktemp("every metric")
    with chdir(folder):
        models = {step: tiny_vit(step) for step in (1, 2)}
        for step, model in models.items():
            torch.save(model.state_dict(), f"step_{step}.pt")
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        llama = small_llama(vocab_size=len(tokenizer))
        for part in (llama, tokenizer):
            part.save_pretrained("llama")
        images = {
            "model": TINY | {"checkpoints": "*.pt", "classes": CLASSES},
            "data": {"images": image_folder("photos", 14)},
            "metrics": "all",
        }
        text = {"model": {"hf": "llama"}}
        runs = {
            "images": images | SETTINGS,
            "task": text | {"data": PROMPTS["task"], "metrics": ["behaviour", "controls"]},
            "concepts": text | {"data": PROMPTS["concepts"]},
            "texts": text
            | {"data": {"texts": text_table("a.csv")}, "metrics": ["redundancy", "attention"]},
        }
        plans = run_study({"runs": runs})
        file = stored(plans["images"], "step_000001")
        config = timm.data.resolve_model_data_config(models[1]) | {"input_size": (3, 16, 16)}
        transform = timm.data.create_transform(**config)
        pixels = [
            transform(Image.open(f"photos/{name}").convert("RGB")) for name in file["sample_id"]
        ]
        return {
            "tables": {name: dict(ls.load(plan.folder)) for name, plan in plans.runs.items()},
            "files": {step: stored(plans["images"], f"step_{step:06d}") for step in models},
            "texts": [
                TEXTS[int(each.split(":")[0]) - 1] for each in stored(plans["texts"])["sample_id"]
            ],
            "models": models,
            "batches": [(torch.stack(pixels), file["label"])],
            "llama": llama,
            "tokenizer": tokenizer,
        }


def same_rows(found, expected, tolerance):
    """Python has no file names, so its `sample_id` is the row's number."""
    assert list(found) == list(expected)
    found, expected = (
        table.drop(columns="sample_id", errors="ignore").reset_index(drop=True)
        for table in (found, expected)
    )
    pd.testing.assert_frame_equal(
        found, expected, check_dtype=False, rtol=tolerance, atol=tolerance
    )


@pytest.mark.hub
@pytest.mark.xdist_group("every metric")
@pytest.mark.parametrize("name", OFFERED)
def test_measure_gives_the_rows_of_the_workflows_table(study, name):
    [run] = [kind for kind in PROMPTS if kind in METRICS[name].needs] or ["images"]
    expected, settings = study["tables"][run][name], SETTINGS.get(name, {})
    if run == "images":
        found = ls.measure(
            study["models"], name, batches=study["batches"], classes=CLASSES, settings=settings
        )
    else:
        found = ls.measure(study["llama"], name, data=PROMPTS[run], tokenizer=study["tokenizer"])
    same_rows(found, expected, 2e-4)
    assert ls.plot(found).has_data()
    if run == "images" and name in OF_ARRAYS:
        series = {step: file["mean"] for step, file in study["files"].items()}
        found = ls.measure(series, name, labels=study["files"][1]["label"], **settings)
        same_rows(found.assign(pooling="mean"), expected[expected["pooling"] == "mean"], 1e-7)


@pytest.mark.hub
@pytest.mark.xdist_group("every metric")
@pytest.mark.parametrize("name", ["redundancy", "attention"])
def test_padded_texts_give_the_workflows_rows(study, name):
    tokenizer = study["tokenizer"]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(study["texts"], padding=True, return_tensors="pt")
    same_rows(ls.measure(study["llama"], name, batches=batch), study["tables"]["texts"][name], 1e-5)


rng = np.random.default_rng(0)
LABELS = np.arange(90) % 3
X = (rng.standard_normal((90, 6)) * np.arange(1, 7) + 4 * np.eye(6)[LABELS]).astype(np.float32)
LAYERS = {"block_01": X, "block_02": np.tanh(X / 4) + rng.standard_normal((90, 6), np.float32) / 9}
TOKENS = {name: x.reshape(90, 2, 3) for name, x in LAYERS.items()}


def deviation(x):
    return x.std()


def distance(x, y):
    return abs(x - y).mean()


EVERY_KIND = [*OF_ARRAYS, "token_covariance", deviation, distance]


def measured(name, change=lambda x: x, rows=slice(None)):
    layers = {
        key: change(x[rows])
        for key, x in (TOKENS if name == "token_covariance" else LAYERS).items()
    }
    is_series = name in METRICS and METRICS[name].kind == "series"
    source = [layers, {key: x**3 for key, x in layers.items()}] if is_series else layers
    labels = None if callable(name) else LABELS[rows]
    return ls.measure(source, name, labels=labels, **SETTINGS.get(name, {}))


@pytest.mark.parametrize("name", [name for name in EVERY_KIND if name not in ("order", "tsne")])
def test_the_order_of_the_rows_does_not_matter(name):
    """Only seeded folds and subsets depend on it, and those stay within the interval."""
    first, second = measured(name), measured(name, rows=rng.permutation(90))
    if name == "pca":
        first, second = (
            table.sort_values(["layer", "value"], ignore_index=True) for table in (first, second)
        )
    seeded = first["statistic"].isin(["probe", "dimension_scale"])
    np.testing.assert_allclose(
        second["value"][~seeded], first["value"][~seeded], rtol=1e-4, atol=2e-4
    )
    assert ((second["value"] - first["value"]).abs() <= first["high"] - first["low"])[seeded].all()


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_constant_layer_is_undefined_with_its_reason(name):
    table = measured(name, lambda x: 0 * x + 3)
    uncentred = table["statistic"].map({"rankme": 1, "spread": 0})  # these describe a point too
    assert list(table["value"][uncentred.notna()]) == list(uncentred.dropna())
    table = table[uncentred.isna()]
    assert table["value"].isna().all() and (table["note"] != "").all()


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize("count", [2, 3, 5])
def test_too_few_samples_give_a_value_or_a_reason(name, count):
    table = measured(name, rows=slice(count))
    assert (np.isfinite(table["value"]) | (table["note"] != "")).all()


@pytest.mark.parametrize("name", EVERY_KIND)
def test_torch_and_numpy_give_the_same_table(name):
    tensors = measured(name, lambda x: torch.tensor(x, requires_grad=True))
    columns = ["statistic", "value", "low", "high", "chance"]
    # Torch's `std` divides by N - 1 where NumPy's divides by N.
    pd.testing.assert_frame_equal(
        tensors[columns], measured(name)[columns], rtol=5e-3 if name is deviation else 1e-5
    )


@pytest.mark.parametrize("name", ["attention", "token_dynamics", "redundancy", "optimization"])
def test_metrics_that_run_the_model(name):
    """They leave it as it was, and do not depend on the order or the type of its inputs."""
    model, images = tiny_vit(drop_rate=0.5).train().requires_grad_(False), torch.randn(8, 3, 16, 16)
    weights, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    options = {"classes": range(3), "settings": SETTINGS.get(name, {})}
    first = ls.measure(model, name, batches=[(images, LABELS[:8])], **options)
    assert model.training and not any(p.requires_grad for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    second = ls.measure(model, name, batches=[(images.flip(0).numpy(), LABELS[7::-1])], **options)
    statistic = METRICS[name].figures[0].shows[0]
    assert values(second, statistic) == pytest.approx(values(first, statistic), abs=1e-4)
    same = (
        ls.measure(
            model, name, batches=[(images[:1].expand(2, -1, -1, -1), [0, 1])], classes=range(3)
        )
        if name != "optimization"
        else first
    )
    assert (np.isfinite(same["value"]) | (same["note"] != "")).all()


def test_a_head_is_fitted_on_other_samples_of_a_sorted_loader():
    loader = DataLoader(TensorDataset(torch.randn(90, 3, 16, 16), torch.arange(90) // 30), 16)
    table = ls.measure(tiny_vit(), "redundancy", batches=loader, samples=20)
    assert table["note"][0] == "loss of a linear head fitted on 70 other samples"


def test_two_models_layer_by_layer():
    table = ls.measure({"a": X}, "cka", other=LAYERS)
    assert values(table, "cka", layer_a="a") == pytest.approx([1, reference.cka(*LAYERS.values())])
    assert list(ls.measure(X, "mutual_knn", other=X, neighbours=30)["chance"]) == [30 / 89]


def test_labels_and_pooling_come_from_a_capture():
    images = torch.randn(60, 3, 16, 16) + 3 * torch.eye(3)[LABELS[:60], :, None, None]
    loader = DataLoader(TensorDataset(images, torch.tensor(LABELS[:60])), 8, shuffle=True)
    table = ls.measure(ls.capture(tiny_vit(), loader, "mean"), "probe")
    assert set(table["pooling"]) == {"mean"} and table["value"].min() > 0.8


def test_a_series_of_labels_is_joined_by_its_index():
    names = [f"s{i}" for i in range(90)]
    frame, labels = pd.DataFrame(X, names), pd.Series(LABELS, names).sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(
        ls.measure(frame, "probe", labels=labels), ls.measure(X, "probe", labels=LABELS)
    )


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((LAYERS, "cak"), {}, "Did you mean 'cka'"),
        ((LAYERS, "mle"), {"neighbors": 5}, "Did you mean 'neighbours'"),
        ((LAYERS, "svcca"), {"variance": 2}, "less than or equal to 1"),
        ((LAYERS, "probe"), {}, "two different labels"),
        ((LAYERS, "probe"), {"labels": LABELS[1:]}, "each of the 90 samples"),
        (
            (LAYERS, "probe"),
            {"labels": np.where(LABELS, LABELS, np.nan)},
            "30 of the labels are missing",
        ),
        ((LAYERS, distance), {"labels": LABELS}, "an argument that is called `labels`"),
        ((torch.nn.Linear(2, 2), "cka"), {"batches": ["a text"]}, "Tokenize it first"),
        ((LAYERS, "attention"), {}, "runs the model"),
        ((LAYERS, "stability"), {}, "Give a series"),
        ((LAYERS, "controls"), {}, "a task"),
        ((LAYERS, "twonn"), {"other": LAYERS}, "a metric of pairs"),
        ((LAYERS, "twonn"), {"standardize": [*range(999)]}, r"5, \.\.\.]$"),
        ((LAYERS, "token_covariance"), {}, "samples x tokens x features"),
        (({"a": X, "b": X[1:]}, "cka"), {}, "'a' has 90 samples and 'b' has 89"),
        (({"base": LAYERS, "tuned": LAYERS}, "cka"), {}, "checkpoints' numbers"),
        ((torch.nn.Linear(2, 2), "cka"), {}, "needs either `batches`"),
        ((torch.nn.Linear(2, 2), "cka"), {"data": ["a text"]}, "needs either `batches`"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ls.measure(*arguments, **options)


def test_several_arrays_are_layers_unless_the_metric_is_of_a_series():
    assert list(ls.measure([X, 2 * X], "twonn")["layer"]) == ["0", "1"]
    assert values(ls.measure({0: X, 9: 2 * X}, "stability"), "first_to_last") == pytest.approx(1)


def test_continuous_labels_are_no_classes():
    [row] = ls.measure(X, "probe", labels=X[:, 0]).itertuples()
    assert np.isnan(row.value) and "form no classes" in row.note
