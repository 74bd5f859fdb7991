"""Time and peak memory, printed as the rows of a Markdown table."""

import contextlib
import ctypes
import gc
import re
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
    memory: float
    """The most bytes that the work added to this process and to those that it started."""
    result: object

    def __str__(self):
        time = f"{self.seconds * 1e3:.3g} ms" if self.seconds < 0.1 else f"{self.seconds:.3g} s"
        return f"{time}, {self.memory / 1e6:,.0f} MB"


def own_peak():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def of_children():
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def cost(function, budget=3.0):
    """The fastest of up to twenty calls: as many as start within `budget` seconds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far
    done, times, start, children = threading.Event(), [], own_peak(), [0]

    def watch():
        while not done.wait(0.25):
            children.append(of_children())

    threading.Thread(target=watch, daemon=True).start()
    while not times or (sum(times) < budget and len(times) < 20):
        result, began = None, time.perf_counter()
        with contextlib.redirect_stdout(None):
            result = function()
        times.append(time.perf_counter() - began)
    done.set()
    return Cost(min(times), own_peak() - start + max(children), result)


def ratio(slower, faster, digits=1):
    return f"{slower.seconds / faster.seconds:.{digits}f}x"


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    line(*names)
    print("|---" * len(names) + "|")


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path(folder)
