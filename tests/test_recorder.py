"""The Recorder's samples and its folder, across restarts and second trainings."""

import itertools
import warnings
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import run_stages, tiny_vit, values
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import layerscope as ls

IMAGES = torch.randn(500, 3, 16, 16, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(IMAGES, torch.arange(500) // 50)
FORMS = {
    "loader": lambda loader: loader,
    "list": list,
    "generator": lambda loader: (batch for batch in loader),
    "batch sampler": lambda loader: DataLoader(DATA, batch_sampler=loader.batch_sampler),
}


def column(path, name):
    with h5py.File(path) as file:
        return list(file[name].asstr()) if file[name].dtype == object else file[name][:]


def movement(folder="acts"):
    plan = run_stages({"activations": f"{folder}/*.h5", "metrics": ["stability"]})
    return values(ls.load(plan.folder)["stability"], "first_to_last", layer="block_02")


def contents(folder="acts"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.h5")}


def train(model, epochs, rate=0.01, folder="acts"):
    recorder = ls.Recorder(model, DataLoader(DATA, 32), folder, samples=20)
    for epoch in epochs:
        recorder.record(epoch=epoch)
        for parameter in model.parameters():
            parameter.data += rate * parameter.std().nan_to_num() * parameter.sin()
    return model


@pytest.mark.parametrize("form", FORMS)
def test_a_restart_draws_the_same_samples(here, form):
    model = tiny_vit()
    for epoch in range(2):
        torch.manual_seed(epoch)
        batches = FORMS[form](DataLoader(DATA, 32 + epoch, shuffle=True))
        ls.Recorder(model, batches, "acts", samples=100).record(epoch=epoch)
    assert movement() == pytest.approx(1, abs=1e-5)


def test_a_restart_with_augmentation_and_a_dropped_last_batch(here):
    class Noisy(TensorDataset):
        def __getitem__(self, i):
            return IMAGES[i] + torch.randn(3, 16, 16) + np.random.rand()  # noqa: NPY002

    model = tiny_vit()
    for epoch in range(2):
        torch.manual_seed(epoch)
        loader = DataLoader(Noisy(IMAGES), 300, shuffle=True, drop_last=True)
        ls.Recorder(model, loader, "acts", samples=100).record(epoch=epoch)
    assert movement() == pytest.approx(1, abs=1e-5)


def test_a_restart_on_other_samples_is_refused(here):
    ls.Recorder(tiny_vit(), IMAGES[:50], "acts").record(epoch=0)
    before = contents()
    with pytest.raises(ValueError, match="recorded on other samples"):
        ls.Recorder(tiny_vit(), IMAGES[50:100], "acts").record(epoch=1)
    assert contents() == before


@pytest.mark.parametrize("form", FORMS)
def test_data_sorted_by_class_is_drawn_from_as_a_whole(here, form):
    model = tiny_vit()
    path = ls.Recorder(model, FORMS[form](DataLoader(DATA, 32)), "acts", samples=100).record(step=0)
    counts = Counter(column(path, "label"))
    assert len(counts) == 10 and counts.total() == 100 and max(counts.values()) < 22
    every, rows = ls.capture(model, IMAGES)["block_02"], column(path, "cls/block_02")
    nearest = np.linalg.norm(rows[:, None] - every, axis=2).argmin(1)
    np.testing.assert_allclose(rows, every[nearest], atol=1e-5)
    assert [str(i // 50) for i in nearest] == column(path, "label")


def test_a_samplers_part_of_the_dataset_is_respected(here):
    loader = DataLoader(DATA, 32, sampler=SubsetRandomSampler(range(400, 500)))
    path = ls.Recorder(tiny_vit(), loader, "acts", samples=40).record(step=0)
    assert set(column(path, "label")) == {"8", "9"}


def test_an_endless_stream(here):
    with pytest.warns(UserWarning, match="drawn from the first 1,000"):
        recorder = ls.Recorder(tiny_vit(), itertools.repeat(IMAGES), "acts", samples=10)
    assert len(column(recorder.record(step=0), "sample_id")) == 10


def test_batches_changed_in_place_later(here):
    batches = list(IMAGES[:64].clone().split(16))
    recorder = ls.Recorder(tiny_vit(), batches, "acts")
    recorder.record(epoch=0)
    for batch in batches:
        batch.lerp_(batch.flip(0), 0.5)
    recorder.record(epoch=1)
    assert movement() == pytest.approx(1, abs=1e-6)


def test_a_model_that_changes_its_input_in_place(here):
    model = tiny_vit()
    model.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    recorder = ls.Recorder(model, IMAGES[:64].clone(), "acts")
    first, second = (column(recorder.record(epoch=i), "cls/block_02") for i in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("epochs", [[0, 1], [1, 2]])
def test_a_second_training_loses_and_splices_nothing(here, epochs):
    train(tiny_vit(0), range(4))
    first = contents()
    with pytest.warns(UserWarning, match="4 record.* earlier_1|now in acts/earlier_1"):
        train(tiny_vit(1), epochs)
    assert contents("acts/earlier_1") == first
    assert sorted(path.name for path in Path("acts").glob("*.h5")) == [
        f"epoch_{epoch:03d}.h5" for epoch in epochs
    ]


def test_a_second_training_from_the_same_start(here):
    train(tiny_vit(), range(4))
    first = contents()
    with pytest.warns(UserWarning, match="earlier training"):
        train(tiny_vit(), range(2), rate=0.1)
    assert contents("acts/earlier_1") == first and len(list(Path("acts").glob("*.h5"))) == 2


def test_the_same_recorder_over_a_model_that_was_reset(here):
    model = tiny_vit(0)
    recorder = ls.Recorder(model, IMAGES[:20], "acts")
    for epoch in range(3):
        recorder.record(epoch=epoch)
    first = contents()
    model.load_state_dict(tiny_vit(1).state_dict())
    with pytest.warns(UserWarning, match="earlier training"):
        recorder.record(epoch=0)
    assert contents("acts/earlier_1") == first and len(list(Path("acts").glob("*.h5"))) == 1


@pytest.mark.parametrize("rate", [0.01, 0.02], ids=["exactly", "otherwise"])
def test_a_run_resumed_from_an_earlier_checkpoint(here, rate):
    train(tiny_vit(), range(5))
    first, model = contents(), train(tiny_vit(), range(2), folder="elsewhere")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, range(2, 6), rate)
    now = contents()
    assert set(first.values()) <= set(now.values()) and now["epoch_001.h5"] == first["epoch_001.h5"]
    assert len(list(Path("acts").glob("*.h5"))) == 6
    assert Path("acts/earlier_1").exists() == bool(caught) == (rate == 0.02)


def test_a_second_training_with_the_same_start_and_another_schedule(here):
    train(tiny_vit(), [0, 1, 2])
    first = contents()
    with pytest.warns(UserWarning, match="earlier training"):
        train(tiny_vit(), [0, 10, 20])
    assert contents("acts/earlier_1") == first
    assert sorted(path.stem[-2:] for path in Path("acts").glob("*.h5")) == ["00", "10", "20"]
