"""A figure of the study: the tables that it shows, and the job that draws it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerscope.metrics.interface.declaration import Figure
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.job import job


@dataclass(frozen=True)
class Drawing:
    folder: Path
    figure: Figure
    subject: str
    """The runs and models that it shows, in words."""
    tables: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    """Those beyond the figure's own."""
    kept: Sequence[str] = ()
    """The manifests of the stored arrays that it also reads."""
    overlaid: Sequence[str] = ()
    """If its tables are one metric's of several runs: the names of those runs."""

    def image(self, suffix: str) -> str:
        return f"{self.folder}/figures/{self.figure.name}.{suffix}"

    def job(self, suffix: str, look: dict[str, Any]) -> Job:
        module = f"layerscope.reporting.figures.{self.figure.draw.split('.')[0]}"
        arguments = {
            "function": self.figure.draw,
            "options": self.figure.options | self.options,
            "look": look,
            "subject": self.subject,
            "tables": self.tables,
            "overlaid": self.overlaid,
        }
        inputs = [*self.tables, *self.kept]
        return job("draw", self.image(suffix), module, arguments=arguments, inputs=inputs)
