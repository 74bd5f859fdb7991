"""The Recorder during a training: what it logs, and the faults that must not stop it."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    read_h5,
    small_llama,
    tiny_vit,
)

import layerscope as ls


def test_the_recorder_logs_scalars_and_survives_nan(here):
    model, logged = tiny_vit(), {}
    batches = [(torch.randn(20, 3, 16, 16), torch.arange(20) % 2)]
    options = {
        "metrics": ["spectrum", "cka", "probe"],
        "log": lambda x, step: logged.update({step: x}),
    }
    recorder = ls.Recorder(model, batches, "records", **options)
    recorder.record(step=0)
    expected = ls.cka(*ls.capture(model, batches, "mean", [1, 2]).values())
    assert logged[0]["cka/mean/block_01-block_02"] == pytest.approx(expected, abs=1e-5)
    assert {"rankme/cls/block_03", "probe/mean/final_norm"} < logged[0].keys()
    assert all(isinstance(x, float) and np.isfinite(x) for x in logged[0].values())
    for weight in (model.blocks[1].mlp.fc1.weight, model.patch_embed.proj.weight):
        saved = weight.data.clone()
        weight.data[0] = torch.nan
        with pytest.warns(UserWarning, match="NaN or infinity"):
            assert recorder.record(step=1) is None
        weight.data.copy_(saved)
    assert logged[1] == {"not_finite": 1}
    restarted = ls.Recorder(model, batches, "records", **options)
    restarted.record(step=2)
    assert set(restarted.tables["spectrum"]["checkpoint"]) == {0, 2}
    with pytest.raises(ValueError, match="from one record"):
        ls.Recorder(model, batches, "records", metrics="stability")


def test_the_trainers_callback(here):
    import transformers

    model, steps = small_llama(), []
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (20, 8))]
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    log = lambda values, step: steps.append(step)  # noqa: E731
    for folder, every in (("by_step", 4), ("by_epoch", None)):
        recorder = ls.Recorder(
            model, trainer.get_eval_dataloader(), folder, metrics="spectrum", log=log
        )
        trainer.add_callback(recorder.callback(every))
    trainer.train()
    assert steps == [0, 0, 4, 5, 8, 10, 10] and len(list(Path("by_step").glob("*.h5"))) == 4
    assert ls.answer(recorder.tables)["answer"].item() == "none"


@pytest.mark.parametrize("pooling", ["cls", None])
@pytest.mark.parametrize("spoilt", ["cls_token", "head.weight"])
def test_nan_weights_never_stop_training_or_change_the_poolings(here, pooling, spoilt):
    model = tiny_vit()
    recorder = ls.Recorder(model, [torch.randn(8, 3, 16, 16)], "records", pooling)
    first = read_h5(recorder.record(step=0))
    model.get_parameter(spoilt).data.fill_(torch.nan)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path = recorder.record(step=1)
    assert read_h5(path).keys() == first.keys() if path else "NaN" in str(caught[-1].message)


def test_a_live_metric_that_fails_later_does_not_stop_training(here):
    divisors, model = [1], tiny_vit()

    def fragile(x):
        return float(x.std()) / divisors[-1]

    recorder = ls.Recorder(model, [torch.randn(8, 3, 16, 16)], "records", metrics=fragile)
    recorder.record(step=0)
    divisors.append(0)
    with pytest.warns(UserWarning, match="`fragile` failed at step_000001"):
        assert recorder.record(step=1).exists()
