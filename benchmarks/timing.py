"""Time and peak memory, printed as the rows of a Markdown table."""

import contextlib
import gc
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


@dataclass
class Cost:
    seconds: float
    peak: float
    """Bytes of resident memory, with child processes."""
    start: float
    result: object

    def __str__(self):
        return f"{self.seconds:.3g} s, +{(self.peak - self.start) / 1e6:,.0f} MB"


def resident():
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def cost(function, budget=3.0):
    """The fastest of up to five calls: as many as start within `budget` seconds."""
    gc.collect()
    done, times, sizes = threading.Event(), [], [resident()]

    def watch():
        while not done.wait(0.2):
            sizes.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    while not times or (sum(times) < budget and len(times) < 5):
        start = time.perf_counter()
        with contextlib.redirect_stdout(None):
            result = function()
        times.append(time.perf_counter() - start)
    done.set()
    return Cost(min(times), max(*sizes, resident()), sizes[0], result)


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    line(*names)
    line(*["---"] * len(names))


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path(folder)
