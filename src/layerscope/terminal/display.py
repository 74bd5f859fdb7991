"""Events as the user sees them: live bars in a terminal, and plain lines anywhere else."""

import time
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from layerscope.terminal.summary import summary
from layerscope.terminal.work import Task, Work, contents, duration, part_of


class Display:
    def __init__(self, console: Console, quiet: bool) -> None:
        self.console, self.quiet = console, quiet
        self.work: Work | None = None
        """`None` until Snakemake has decided what to run."""
        self.folders: list[str] = []
        self.errors: list[str] = []
        self.last_line = ""
        self._notices: set[str] = set()
        self._began, self._spinner = time.monotonic(), Spinner("dots")

    def print(self, text: str | Text, style: str = "") -> None:
        self.console.print(Text(text, style) if isinstance(text, str) else text)

    def take(self, kind: str, content: Any) -> None:
        if kind == "study":
            self.folders = content
        elif kind == "plan":
            self._plan(content)
        elif kind == "error":
            self.errors.append(content)
        elif kind == "notice" and content not in self._notices:
            self._notices.add(content)
            self.print(content, "yellow")
        elif self.work and kind == "progress" and content[0] in self.work.tasks:
            self.work.tasks[content[0]].report(*content[1:])
        elif self.work and kind in ("started", "finished", "failed") and content in self.work.tasks:
            self.work.change(content, kind)
            is_done = all(task.state == "finished" for task in self.work.parts[part_of(content)])
            if is_done and not (self.console.is_terminal or self.quiet):
                self.print(f"{part_of(content)}: done after {self._elapsed}.")

    def _plan(self, stages: dict[str, str]) -> None:
        self.work = Work({output: Task(output, stage) for output, stage in stages.items()})
        if not self.quiet:
            self.print("To make:" if stages else "Everything is up to date.", "bold")
            for name, tasks in self.work.parts.items():
                if name != "report":
                    self.print(f"  {name}: {contents(tasks)}")

    @property
    def _elapsed(self) -> str:
        return duration(time.monotonic() - self._began)

    def __rich__(self) -> RenderableType:
        if not self.work:
            self._spinner.update(text=Text(f"Planning. {self.last_line}"[: self.console.width - 3]))
            return self._spinner
        table = Table.grid(padding=(0, 2))
        for wraps in (False, False, False, True):
            table.add_column(no_wrap=not wraps, overflow="ellipsis")
        for name, tasks in self.work.parts.items():
            table.add_row(Text(name), *self._progress(tasks))
        every = list(self.work.tasks.values())
        at_once = max(sum(task.state == "started" for task in every), 1)
        longest = max((self.work.seconds_left([task]) for task in every), default=0)
        left = max(self.work.seconds_left(every) / at_once, longest)
        return Group(table, Text(f"{self._elapsed} so far, about {duration(left)} left", "dim"))

    def _progress(self, tasks: list[Task]) -> tuple[RenderableType, ...]:
        finished = [task for task in tasks if task.state == "finished"]
        running = [task for task in tasks if task.state == "started"]
        done: float = sum(task.usual_seconds for task in finished)
        done += sum(task.usual_seconds * task.share for task in running)
        bar = ProgressBar(sum(task.usual_seconds for task in tasks), done, width=20)
        status = Text("done" if finished == tasks else "waiting", "dim")
        if any(task.state == "failed" for task in tasks):
            status = Text("failed", "red")
        elif running:
            status = Text(max(running, key=lambda task: task.usual_seconds).activity, no_wrap=True)
        return bar, f"{len(finished)}/{len(tasks)}", status

    def conclude(self, report: Path) -> None:
        """After a success. A summary is shown only if the whole study is known to be current."""
        assert self.work
        if str(report) in self.work.tasks or not self.work.tasks:
            for folder in self.folders * (not self.quiet):
                for line in summary(Path(folder)):
                    self.print(line)
        is_new = str(report) in self.work.tasks or (not self.work.tasks and self.folders)
        where = f" Open {report.resolve()}" if is_new and report.exists() else ""
        self.print(f"Done in {self._elapsed}.{where}", "bold green")
