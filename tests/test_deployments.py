"""The slow checks, each with its own make target: conda, installs and Slurm."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from support import (
    ROOT,
    TINY,
    command,
    image_folder,
    same_tables,
    snakemake,
    wait_for,
    write_config,
)

SMALL = {
    "model": TINY,
    "data": {"images": "photos"},
    "train": {"epochs": 30, "batch_size": 16},
    "metrics": ["twonn"],
}
SLURM_CONF, MARK = Path("/etc/slurm/slurm.conf"), "# Written by Layerscope's tests."
GRES_CONF = SLURM_CONF.with_name("gres.conf")


def run(*arguments, **options):
    done = subprocess.run(
        list(map(str, arguments)),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def study(folder, **changes):
    image_folder(folder / "photos")
    write_config(folder, {"vit": SMALL | changes})
    return folder


@pytest.mark.conda
def test_a_launcher_with_only_snakemake_and_conda(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "launcher")
    run(tmp_path / "launcher/bin/pip", "install", "snakemake>=9.27,<10")
    vit = {
        "model": TINY,
        "data": {"builtin": "mnist"},
        "train": {"epochs": 1},
        "samples": 100,
        "metrics": ["twonn", "tsne", "redundancy"],
    }
    write_config(
        tmp_path,
        {
            "vit": vit,
            "days": {"model": {"hf": "EleutherAI/pythia-70m"}, "data": {"concepts": "weekdays"}},
        },
    )
    run(
        tmp_path / "launcher/bin/snakemake",
        "-s",
        ROOT / "Snakefile",
        "--configfile",
        "study.yaml",
        "--cores",
        8,
        "--use-conda",
        cwd=tmp_path,
    )
    pinned = re.search(r"transformers==([\d.]+)", (ROOT / "envs/layerscope.yaml").read_text())[1]
    assert f"transformers {pinned}" in (tmp_path / "results/report.html").read_text()
    shutil.rmtree(tmp_path / ".snakemake/conda")


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    """The new environment borrows this one's dependencies, but not its editable Layerscope."""
    run(sys.executable, "-m", "venv", tmp_path / "env")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    run(tmp_path / "env/bin/pip", "install", "--no-deps", package)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    folder, program = study(tmp_path / "elsewhere"), tmp_path / "env/bin/layerscope"
    assert run(
        tmp_path / "env/bin/python", "-c", "import layerscope; print(layerscope.__file__)"
    ).startswith(str(site))
    assert "results/weekdays/figures/concept_map.png" in run(
        program, "run", "--dry-run", cwd=folder
    )
    run(program, "run", "study.yaml", cwd=folder)
    assert (folder / "results/report.html").exists()


@pytest.fixture
def slurm(tmp_path_factory):
    if (
        os.environ.get("SLURM_CONF")
        or Path("/etc/slurm-llnl/slurm.conf").exists()
        or Path("/run/slurm/conf").exists()
        or any(f.exists() and not f.read_text().startswith(MARK) for f in (SLURM_CONF, GRES_CONF))
    ):
        pytest.fail("this machine has a Slurm config of its own, which the test will not touch")
    state, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    settings = f"""
        ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser={getpass.getuser()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny AuthInfo=socket={state}/munge.socket
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MinJobAge=86400
        SelectType=select/cons_tres SelectTypeParameters=CR_Core SlurmdParameters=config_overrides
        StateSaveLocation={state} SlurmdSpoolDir={state}/spool ReturnToService=2
        SlurmctldPidFile={state}/ctld.pid SlurmdPidFile={state}/d.pid
        SchedulerParameters=batch_sched_delay=0 GresTypes=gpu
    """.split()
    nodes = [
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=200000 Gres=gpu:2",
        "PartitionName=main Nodes=ALL Default=YES",
    ]
    (state / "munge.key").write_bytes(os.urandom(64))
    (state / "munge.key").chmod(0o400)
    munge = [
        f"--{name}={state}/munge.{name.split('-')[0]}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    daemons = []
    try:
        SLURM_CONF.write_text("\n".join([MARK, *settings, *nodes, ""]))
        # Slurm hands out any device file as a GPU. The jobs find no real one.
        GRES_CONF.write_text(f"{MARK}\nName=gpu File=/dev/zero\nName=gpu File=/dev/null\n")
        for daemon in (
            ["munged", "--foreground", "--force", *munge],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            daemons.append(subprocess.Popen(daemon))
            time.sleep(1)
        wait_for(
            lambda: "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True).stdout
        )
        yield
        run("scancel", "--me")
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        SLURM_CONF.unlink(missing_ok=True)
        GRES_CONF.unlink(missing_ok=True)


@pytest.mark.slurm
def test_a_study_through_slurm_with_a_cancelled_training_job(tmp_path, slurm):
    local, cluster = (
        study(tmp_path / name, train={"epochs": 60, "batch_size": 16})
        for name in ("local", "cluster")
    )
    target = "results/vit/findings.csv"
    threads = [
        "--set-threads",
        *(f"{rule}=1" for rule in ("prepare", "decode", "train", "extract", "measure")),
    ]
    snakemake(local, target, *threads)
    options = [
        "--profile",
        ROOT / "profiles/slurm",
        "--slurm-status-command",
        "squeue",
        "--slurm-init-seconds-before-status-checks",
        3,
        "--seconds-between-status-checks",
        2,
    ]
    launcher = subprocess.Popen(
        command(target, *options, *threads, "--resources", "gpu=0"), cwd=cluster
    )
    try:
        wait_for(
            lambda: (
                launcher.poll() is not None
                or any(cluster.glob("results/vit/checkpoints/*/*/epoch_002.safetensors"))
            )
        )
        run("scancel", "--me")
        assert launcher.wait(600) == 0
    finally:
        launcher.kill()
    same_tables(local, cluster)
    assert "Resuming" in next(cluster.glob("results/logs/vit/train_*.log")).read_text()
    assert trainings(r"JobState=(\w+).*TimeLimit=(\S+).*MinMemoryNode=(\S+)") == [
        ("CANCELLED", "1-00:00:00", "32000M"),
        ("COMPLETED", "1-00:00:00", "62.50G"),
    ]
    # With GPUs, a job gets them on one node. These are not real, so it stops and says so.
    target = next(cluster.glob("results/vit/checkpoints/*/seed_0.json")).relative_to(cluster)
    output = snakemake(cluster, target, "--force", "--retries", 0, *options, *threads, ok=False)
    assert "was given a GPU, but" in output
    assert trainings(r"NumNodes=(\S+).*gpu[:=](\d)") == [("1", "1")]


def trainings(pattern):
    lines = run("scontrol", "--oneliner", "show", "jobs").splitlines()
    found = (re.search(pattern, line) for line in lines if "rule_train" in line)
    return [each.groups() for each in found if each]
