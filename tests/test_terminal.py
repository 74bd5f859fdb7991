"""What `layerscope run` shows: piped, in a terminal, after a failure and after Ctrl-C."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import wait_for, write_config

COMMAND = [str(Path(sys.executable).with_name("layerscope")), "run", "study.yaml"]


@pytest.fixture
def study(here):
    rng = np.random.default_rng(0)
    labels, noise = np.arange(80) % 2, rng.normal(size=(2, 80, 4))
    np.savez("a.npz", label=labels, weak=noise[0], strong=noise[1] + 3 * labels[:, None])
    write_config(here, runs := {"good": {"activations": "a.npz", "metrics": ["probe"]}})
    return runs


def run(*arguments, ok=True):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout + done.stderr


def test_piped_output_is_short_and_plain_and_ends_with_the_answer(study, here):
    assert "rule measure" in run("--dry-run")
    output = run()
    lines = output.splitlines()
    assert len(lines) <= 12 and "\x1b" not in output and "rule " not in output
    assert lines[:2] == ["To make:", "  good: 1 table, 1 figure"]
    assert "best_layer: A probe reads the labels best from strong" in output
    assert lines[-1].endswith(f"Open {here.resolve() / 'results/report.html'}")
    assert "rule measure" in Path("results/logs/run.txt").read_text()
    again = run()
    assert again.startswith("Everything is up to date.") and "best_layer" in again
    assert "Nothing to be done" in run("--verbose")
    assert len(run("--quiet", "all", "results/good/figures/probe.pdf").splitlines()) == 1
    assert Path("results/good/figures/probe.pdf").exists()


def test_a_mistake_in_the_command_gets_few_lines(study):
    [line] = run("--dryy-run", ok=False).splitlines()
    assert "--dryy-run" in line
    assert "results/nothing.csv" in run("results/nothing.csv", ok=False)


def test_a_failed_run_costs_only_itself(study, here):
    np.savez("b.npz", x=np.full((9, 2), np.nan))
    write_config(here, study | {"bad": {"activations": "b.npz", "metrics": ["twonn"]}})
    output = run(ok=False)
    assert output.count("Error in bad:") == 1 and "Traceback" not in output
    page = Path("results/report.html").read_text()
    assert "reads the labels best from strong" in page and "Error in bad:" in page
    np.savez("b.npz", x=np.random.default_rng(0).normal(size=(30, 2)))
    run()
    assert "Error in" not in Path("results/report.html").read_text()


def test_a_terminal_shows_progress_and_ctrl_c_stops_cleanly(study, here):
    Path("mine.py").write_text(
        "import pathlib, time\ndef slow(x):\n"
        "    pathlib.Path('begun').touch(); time.sleep(99); pathlib.Path('ended').touch()"
    )
    write_config(here, {"good": study["good"] | {"metrics": ["mine:slow"]}})
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    settings = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    # Tests that run in the background ignore Ctrl-C, and the command would inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        COMMAND, **streams, env=settings, start_new_session=True, preexec_fn=heed
    )
    os.close(theirs)
    shown = bytearray()

    def has_begun():
        shown.extend(os.read(ours, 65536))
        return Path("begun").exists() and b"measuring slow" in shown

    wait_for(has_begun)
    os.killpg(process.pid, signal.SIGINT)
    with suppress(OSError):  # the terminal closes when the command ends
        while part := os.read(ours, 65536):
            shown.extend(part)
    assert process.wait() == 130 and b" left" in shown and b"Stopped. Finished work" in shown
    assert b"Traceback" not in shown and b"Error" not in shown and not Path("ended").exists()
