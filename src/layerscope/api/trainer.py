"""The callback through which `transformers.Trainer` drives a Recorder."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class RecordingCallback(TrainerCallback):
    def __init__(self, record: Callable[..., Any], every: int | None) -> None:
        self._record, self._every = record, every
        self._last: int | None = None

    def _once(self, state: Any) -> None:
        if state.is_world_process_zero and state.global_step != self._last:
            self._last = state.global_step
            self._record(step=state.global_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._last = None
        self._once(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # At the end of training, the Trainer may already have gone back to its best checkpoint.
        is_due = self._every and state.global_step % self._every == 0
        if is_due or state.global_step >= state.max_steps:
            self._once(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not self._every or control.should_training_stop:
            self._once(state)
