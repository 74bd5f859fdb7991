"""The threads and memory that the running job may use."""

import ctypes
import os
import platform


def threads() -> int:
    """How many threads this job may use. Snakemake sets the variable for each job."""
    return int(os.environ.get("OMP_NUM_THREADS", "1"))


def room_for_layers(megabytes: int | None) -> float:
    """The bytes that a metric may fill with layers: half of the job's memory.

    A job that was given no `mem_mb` takes the same share of the machine's memory as of its cores.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = min(threads() / (os.cpu_count() or 1), 1)
    return (1e6 * megabytes if megabytes else share * machine) / 2


def keep_freed_memory() -> None:
    """Have this process reuse the large blocks that it frees, for the rest of its life.

    glibc returns each to the kernel, which then has to clear every page of the next one. With
    logits or gradients of hundreds of megabytes, that takes a third of a pass.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)
