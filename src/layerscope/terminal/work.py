"""The jobs of one command: which are done, and how long the rest will take."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from layerscope.wording import counted

STAGES = {
    # stage: (what it is doing, what it makes, its seconds in a small study)
    "prepare": ("checking the model", "", 8),
    "decode": ("decoding images", "", 5),
    "train": ("training", "seed to train", 60),
    "extract": ("extracting", "extraction", 12),
    "ingest": ("reading activations", "", 2),
    "measure": ("measuring {}", "table", 3),
    "measure_model": ("measuring {}", "table", 8),
    "training_table": ("", "table", 1),
    "compare": ("comparing by {}", "table", 2),
    "best_match": ("comparing", "table", 4),
    "draw": ("drawing {}", "figure", 1),
    "report": ("writing", "", 3),
}
OTHER = ("", "", 1)


def part_of(output: str) -> str:
    """The run or comparison that a file belongs to."""
    parts = Path(output).parts[1:]
    return parts[1] if parts[0] == "compare" else parts[0].removesuffix(".html")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@dataclass
class Task:
    output: str
    stage: str
    state: str = "waiting"
    began: float = 0.0
    seconds: float = 0.0
    share: float = 0.0
    """How far its progress bar is."""
    first_report: tuple[float, float] | None = None
    """The time and share at which that bar began."""
    activity: str = ""

    @property
    def usual_seconds(self) -> int:
        return STAGES.get(self.stage, OTHER)[2]

    def report(self, share: float, activity: str) -> None:
        if self.first_report is None or share < self.share:
            self.first_report = time.monotonic(), share
        self.share, self.activity = share, activity

    def seconds_left(self, expected: float) -> float:
        if self.state != "started":
            return expected if self.state == "waiting" else 0
        if self.first_report and self.share > self.first_report[1] + 0.01:
            since, start = self.first_report
            return (time.monotonic() - since) * (1 - self.share) / (self.share - start)
        return max(expected - (time.monotonic() - self.began), 1)


@dataclass
class Work:
    tasks: dict[str, Task] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, list[Task]]:
        found: dict[str, list[Task]] = {}
        for task in self.tasks.values():
            found.setdefault(part_of(task.output), []).append(task)
        return found

    def change(self, output: str, state: str) -> None:
        if task := self.tasks.get(output):
            task.state, task.seconds = state, time.monotonic() - task.began
            if state == "started":
                task.began, task.activity = time.monotonic(), _activity(task)

    def seconds_left(self, tasks: list[Task]) -> float:
        """A job is expected to take as long as the run's other jobs of its stage did."""
        took: dict[tuple[str, str], list[float]] = {}
        for task in (each for each in tasks if each.state == "finished"):
            took.setdefault((part_of(task.output), task.stage), []).append(task.seconds)

        def expected(task: Task) -> float:
            like = took.get((part_of(task.output), task.stage), [task.usual_seconds])
            return sum(like) / len(like)

        return sum(task.seconds_left(expected(task)) for task in tasks)


def contents(tasks: list[Task]) -> str:
    """What these jobs make, such as `2 tables, 5 figures`."""
    made = Counter(STAGES.get(task.stage, OTHER)[1] for task in tasks)
    order = dict.fromkeys(thing for _, thing, _ in STAGES.values() if thing and made[thing])
    return ", ".join(counted(made[thing], thing) for thing in order) or counted(len(tasks), "step")


def _activity(task: Task) -> str:
    return STAGES.get(task.stage, OTHER)[0].format(Path(task.output).stem)
