"""Each fault ends in recovery, or in one message that names the cause and the next step."""

import errno
import fcntl
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    SMOLLM,
    TINY,
    command,
    run_stages,
    snakemake,
    stored,
    training_run,
    write_config,
)

import layerscope as ls
from layerscope.errors import InputError
from layerscope.storage import locking
from layerscope.storage.activations import open_activations


def test_a_diverging_loss_stops_with_the_next_step(photos):
    with pytest.raises(InputError, match=r"diverged in epoch 1 .* Lower `train\.lr`"):
        run_stages(training_run(lr=1e30))
    assert [path.name for path in Path().glob("results/run/checkpoints/*/seed_0/*")] == [
        "epoch_000.safetensors"
    ]


def test_a_damaged_checkpoint_is_named_and_never_replaced(photos):
    path = Path(run_stages(training_run(), measure=False).checkpoints(0)[1].path)
    whole = path.read_bytes()
    shutil.rmtree("results/run/activations")
    for damaged in (whole[:1000], whole[:-4] + b"\0\0\0\1"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"epoch_001\.safetensors is damaged"):
            run_stages(training_run())
        assert path.read_bytes() == damaged
    path.unlink()
    with pytest.raises(InputError, match=r"move the folder .* away to train this seed again"):
        run_stages(training_run())


def test_a_flipped_bit_in_token_moments_is_mended(photos):
    def covariance():
        plan = run_stages(training_run(), measure=False)
        return stored(plan, "epoch_001")["tokens"]["block_01"]["feature_covariance"].tobytes()

    good, path = covariance(), Path("results/run/activations/seed_0/epoch_001.h5")
    path.write_bytes(path.read_bytes().replace(good, bytes([good[0] ^ 1]) + good[1:]))
    assert covariance() == good and good in path.read_bytes()


def test_a_flipped_bit_in_stored_activations_is_caught_and_mended(photos):
    plan = run_stages(training_run(), measure=False)
    path = plan.folder / "activations/seed_0/epoch_001.h5"
    good = stored(plan, "epoch_001")["mean"]["block_01"]
    content = bytearray(path.read_bytes())
    content[content.index(good.tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="is damaged"), open_activations(path) as snapshot:
        dict(snapshot.activations.pooled["mean"])
    np.testing.assert_array_equal(
        stored(run_stages(training_run(), measure=False), "epoch_001")["mean"]["block_01"], good
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "file",
    [
        "{seed}/optimiser_001.pt",
        "{seed}/epoch_002.safetensors",
        "results/run/activations/seed_0/epoch_001.h5",
        "results/run/metrics/cka.csv",
    ],
)
def test_a_full_disk_leaves_nothing_half_written(photos, capsys, file):
    study = training_run() | {"metrics": ["cka"]}
    plan = run_stages(study)
    path = Path(file.format(seed=plan.training.folder / "seed_0"))
    expected = Path(plan.table("cka")).read_text()
    shutil.rmtree("results")
    path.parent.mkdir(parents=True)
    path.with_name(f".{path.name}.partial").symlink_to("/dev/full")
    with pytest.raises((OSError, RuntimeError)):
        run_stages(study)
    assert "FAILED: the disk is full" in capsys.readouterr().err and not path.exists()
    assert Path(run_stages(study).table("cka")).read_text() == expected


def test_a_run_that_cannot_fit_is_refused_at_once(photos):
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB more"):
        huge = {"timm": "vit_small_patch16_224"}
        run_stages(training_run(epochs=10_000, seeds=list(range(20))) | {"model": huge})


def arrays():
    np.savez("a.npz", x=np.random.default_rng(0).standard_normal((20, 3)))
    return {"activations": "a.npz"}


def test_without_the_hub_other_runs_finish(here):
    icl = {"model": {"hf": SMOLLM}, "data": {"task": "modular"}}
    write_config(here, {"icl": icl, "local": arrays() | {"metrics": ["tsne"]}})
    with socket.socket() as silent:  # bound, and so ours, but refusing every connection
        silent.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": "http://{}:{}".format(*silent.getsockname())}
        empty = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(here / "empty"))
        output = snakemake(here, ok=False, env=hub | empty)
    assert (
        f"Error in icl: the model {SMOLLM} could not be loaded: the model hub is out of" in output
    )
    assert "Traceback" not in output and "CalledProcessError" not in output
    assert Path("results/local/figures/tsne.png").exists()


def test_a_job_that_is_killed_alone_is_named(here, photos):
    write_config(here, {"vit": training_run(epochs=1000)})
    launcher = subprocess.Popen(command(), stderr=subprocess.PIPE, text=True)
    while "training seed" not in launcher.stderr.readline():
        assert launcher.poll() is None
    for process in psutil.Process(launcher.pid).children(recursive=True):
        process.kill()
    assert "was killed, which usually means" in launcher.communicate()[1]


def test_a_file_system_without_locks(photos, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    plan = run_stages(training_run(), measure=False)
    # HDF5 locks in C, out of a patch's reach. A lock held here would stop it just as well.
    with (plan.folder / "activations/seed_0/epoch_001.h5").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        monkeypatch.setattr(fcntl, "flock", refuse)
        assert locking.take_over()
        run_stages(training_run() | {"metrics": ["cka"]})
    assert "measured 3 of 3" in capsys.readouterr().err
    assert ls.load(plan.folder)["cka"]["value"].notna().any()


def test_a_misspelt_layer_is_refused_before_training(photos):
    with pytest.raises(InputError, match="Did you mean 'block_02'"):
        run_stages(training_run() | {"layers": ["blok_02"]})
    assert not Path("results/run/checkpoints").exists()


@pytest.mark.parametrize(
    "run, message",
    [
        ({"activations": "long.npz"}, "200,001 samples. The limit is 200,000"),
        (training_run() | {"model": TINY | {"args": {"img_size": 4096}}}, "2048 pixels a side"),
    ],
)
def test_input_past_a_limit_is_refused(photos, run, message):
    np.savez("long.npz", x=np.ones((200_001, 1)))
    with pytest.raises(InputError, match=message):
        run_stages(run)


def test_a_table_that_left_the_config_is_not_taken_for_current(here):
    run_stages(arrays() | {"metrics": ["twonn", "cka"]})
    write_config(here, {"run": arrays() | {"metrics": ["cka"]}})
    snakemake(here, "results/run/activations/seed_0/part_0.json")
    assert list(ls.load("results/run")) == ["cka", "answers"]  # the findings were drawn from both
    with pytest.raises(KeyError, match="may be out of date"):
        ls.load("results/run")["twonn"]
