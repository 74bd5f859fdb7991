"""The Snakemake logger that tells `layerscope run` when jobs start and end.

Snakemake finds it by this package's name.
"""

from logging import LogRecord

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent


class LogHandler(LogHandlerBase):
    # Snakemake's own output goes on beside it, and is kept in a file.
    writes_to_stream = writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    def __post_init__(self) -> None:
        self._outputs: dict[int, str] = {}

    def emit(self, record: LogRecord) -> None:
        # Every `snakemake` imports this module, before a Snakefile can prefer its own checkout.
        from layerscope.pipeline import events

        fields = vars(record)
        event = fields.get("event")
        if event == LogEvent.JOB_INFO and fields["output"]:
            self._outputs[fields["jobid"]] = str(fields["output"][0])
            events.send("started", str(fields["output"][0]))
        elif event == LogEvent.JOB_FINISHED:
            events.send("finished", self._outputs.get(fields["job_id"], ""))
        elif event == LogEvent.JOB_ERROR:
            events.send("failed", self._outputs.get(fields["jobid"], ""))
        elif record.getMessage().startswith("Nothing to be done"):
            events.send("plan", {})
