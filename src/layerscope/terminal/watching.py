"""Running Snakemake out of sight, with its output kept in a log."""

import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live

from layerscope.pipeline import events
from layerscope.terminal.display import Display

REPORT = Path("results/report.html")
LOG = Path("results/logs/run.txt")
LAST_LINES = 15


def watch(command: list[str], quiet: bool) -> int:
    """Show the command's events, and return its exit status."""
    console = Console(stderr=True, highlight=False, soft_wrap=not sys.stderr.isatty())
    display, lines, stops = Display(console, quiet), list[str](), list[int]()
    child = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, errors="replace", env=events.listening()
    )
    # Ctrl-C reaches Snakemake too, which stops its jobs. Any other request to end is passed on.
    signal.signal(signal.SIGINT, lambda number, _: stops.append(number))
    signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    live = Live(display, console=console, transient=True, redirect_stdout=False)
    saved = 0
    with child, live if console.is_terminal else nullcontext():
        for line in child.stderr or ():
            if event := events.read(line):
                display.take(*event)
                lines += [f"{event[1]}\n"] * (event[0] in ("notice", "error"))
            elif line.strip() or lines[-1:] != [line]:
                lines.append(line)
                display.last_line = line.strip()
            if display.work and display.work.tasks:
                saved = _log(lines, saved)
    if stops:
        display.print("Stopped. Finished work is kept: run the same command to go on.", "yellow")
        return 128 + signal.SIGINT
    if display.work is None:
        sys.stderr.write(_without_usage(lines))
    elif child.returncode:
        for error in display.errors or ["".join(lines[-LAST_LINES:]).rstrip()]:
            display.print(error, "red" if error.startswith("Error") else "")
        display.print(f"The full log is {LOG}", "dim")
    else:
        display.conclude(REPORT)
    return child.returncode


def _log(lines: list[str], saved: int) -> int:
    """Append the lines after the first `saved`. A full disk must not hide its own error."""
    with suppress(OSError):
        LOG.parent.mkdir(parents=True, exist_ok=True)
        with LOG.open("a" if saved else "w", encoding="utf-8") as file:
            file.writelines(lines[saved:])
    return len(lines)


def _without_usage(lines: list[str]) -> str:
    """What Snakemake said if it ran no jobs. After a mistyped option, that is only the mistake."""
    if lines and lines[0].startswith("usage:"):
        return f"Error: {lines[-1].partition('error: ')[2].strip()}. See `snakemake --help`.\n"
    return "".join(line for line in lines if not line.startswith("Using workflow specific profile"))
