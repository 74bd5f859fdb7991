"""The order that the names of checkpoints imply."""

import re

import pytest

from layerscope.errors import InputError
from layerscope.storage import series


@pytest.mark.parametrize(
    "names, numbers, unit",
    [
        (["step_10000.pt", "step_9000.pt"], [9000, 10000], "step"),
        (["out/checkpoint-10", "out/checkpoint-5"], [5, 10], "step"),
        (
            ["vit_b16_epoch3_loss0.52.pt", "vit_b16_epoch12_loss0.31.pt", "best.pt"],
            [3, 12],
            "epoch",
        ),
        (["epoch=1-step=500.ckpt", "epoch=1-step=90.ckpt"], [90, 500], "step"),
        (["run2/resnet18_7.h5", "run2/resnet18_11.h5"], [7, 11], None),
        (["lr1e-3/m_1.pt", "lr1e-3/m_2.pt"], [1, 2], None),
        (["resnet18_epoch_1.pt", "resnet18_best.pt"], [1], "epoch"),
        (["lr1e-3/resnet18.pt"], [], None),
        (["resnet18_100.pt", "resnet18_200.pt", "resnet18_final.pt", "best.pt"], [100, 200], None),
        (["gpt2_1000_v2.pt", "gpt2_2000_v2.pt", "gpt2_best_v2.pt"], [1000, 2000], None),
        (["step_1.5k.pt", "step_500.pt", "step_2M.pt"], [500, 1500, 2_000_000], "step"),
        (["pythia-70m_9.pt", "pythia-70m_10.pt"], [9, 10], None),
        (["m_100.pt", "m_200.pt", "m_300-v1.pt"], [100, 200, 300], None),
        (["ep90_run_5.pt", "ep90_run_6.pt"], [5, 6], None),
        (["weights.02-0.35.h5", "weights.10-0.21.h5"], [2, 10], None),
        (["epoch_1_acc_85.pt", "epoch_2_acc_71.pt"], [1, 2], "epoch"),
        (["init_0.pt", "model_100.pt"], [0, 100], None),
        (
            ["2027-01-01_900.pt", "2027-01-01_1000.pt", "2027-01-02_1100.pt"],
            [900, 1000, 1100],
            None,
        ),
    ],
)
def test_numbers_from_names(names, numbers, unit):
    found = series.number(names, in_order=False)
    assert (list(found[0].values()), found[1]) == (numbers, unit)


def test_names_without_numbers_need_a_list():
    assert series.number(["before.pt", "after.pt"], in_order=True)[0] == {
        "before.pt": 0,
        "after.pt": 1,
    }
    with pytest.raises(InputError, match="do not give an order"):
        series.number(["before.pt", "after.pt"], in_order=False)


@pytest.mark.parametrize(
    "clear, doubtful",
    [
        (["epoch=0-step=100.ckpt"], ["epoch=2-step=300.ckpt", "epoch=2-step=300-v1.ckpt"]),
        (["epoch_1_acc_71.pt", "epoch_3_acc_80.pt"], ["epoch_2_acc_85.pt", "best_epoch_2.pt"]),
        (["m_100.pt", "m_200.pt"], ["m_300.pt", "m_300_best.pt"]),
        (["m_1_acc_71.pt"], ["m_3_acc_80.pt", "m_2_acc_85.pt"]),
    ],
)
def test_a_doubtful_order_is_refused_by_name_unless_it_is_listed(clear, doubtful):
    names = clear + doubtful
    with pytest.raises(InputError, match=re.escape("{!r} and {!r}".format(*doubtful))):
        series.number(names, in_order=False)
    assert list(series.number(names, in_order=True)[0]) == names
