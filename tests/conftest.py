import gc
import os
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each use every core only slow one another
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Snakemake gives its jobs more. Their idle threads must sleep, and not spin on a shared core.
    os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the collector need not go through the imported libraries again and again


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory, with a space and an accent in its name."""
    folder = tmp_path / "my étude"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def photos(here):
    from support import image_folder  # NumPy must load after the threads are set

    image_folder("photos")


@pytest.fixture(autouse=True)
def no_open_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
