"""Did training work? This table has the loss and accuracy of each epoch, on the training and the
validation split, and the learning rate. Validation accuracy should rise well above chance.

Every run with `train` gets it. Training loss and accuracy are taken on augmented images. Validation
accuracy has a Wilson interval, and its chance level is one over the number of classes.
"""

from collections.abc import Iterator
from typing import Any

from layerscope.metrics.interface.declaration import Figure, Metric
from layerscope.metrics.interface.view import Row, row
from layerscope.numerics.intervals import proportion

METRIC = Metric(
    __name__,
    "training",
    (
        Figure(
            "training_curves",
            "curves.training",
            "Loss and accuracy through training.",
            series=True,
            shows=("val_loss",),
        ),
    ),
    needs=("training",),
)


def measure(records: list[dict[str, Any]]) -> Iterator[Row]:
    for epoch, record in enumerate(records):
        for name, value in record["scores"].items():
            if name == "val_accuracy":
                value = proportion(value, record["validation_size"], 1 / len(record["classes"]))
            yield row(name, value, checkpoint=epoch, unit="epoch")
