"""After any sequence of a user's actions, a study's tables equal those of a fresh folder."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    TINY,
    image_folder,
    replace_keeping_time,
    run_study,
    same_but_for_rounding,
    state_of,
    tiny_vit,
    write_config,
)

import layerscope as ls
from layerscope.errors import InputError

pytestmark = pytest.mark.xdist_group("actions")  # groups start first, and these tests are long
SEEDS = range(int(os.environ.get("LAYERSCOPE_SEQUENCES", 3)))
IDS = np.array([f"s{i}" for i in range(30)])


class User:
    """Has two series of arrays that are compared, and in every third study a model as well."""

    def __init__(self, folder, seed):
        self.folder, self.random = folder / "study", random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.runs = {
            "a": {
                "activations": "a/*.npz",
                "labels": "labels.csv",
                "metrics": ["stability", "probe"],
            },
            "b": {"activations": "b/*.npz", "metrics": ["twonn"]},
        }
        image_folder(self.folder / "photos", 4)
        if seed % 3 == 2:
            model = TINY | {"checkpoints": "c/*.pt"}
            self.runs["c"] = {"model": model, "data": {"images": "photos"}, "metrics": ["cka"]}
        for name in self.runs:
            for step in range(3):
                self.write(self.folder / name / f"step_{step}.{'pt' if name == 'c' else 'npz'}")
        self.relabel()

    def write(self, file):
        with replace_keeping_time(file) as path:
            if file.suffix == ".pt":
                torch.save(tiny_vit(self.random.randrange(100)).state_dict(), path)
            else:
                np.savez(
                    path,
                    sample_id=IDS,
                    **dict(zip("xy", self.rng.standard_normal((2, 30, 4)), strict=True)),
                )

    def any_file(self, pattern="[abc]/step_*"):
        return self.random.choice(sorted(self.folder.glob(pattern)))

    def replace_a_file(self):
        self.write(self.any_file("c/*" if "c" in self.runs else "[ab]/*"))

    def reorder_samples(self):
        file, order = self.any_file("[ab]/*"), self.rng.permutation(30)
        arrays = {name: each[order] for name, each in np.load(file).items()}
        with replace_keeping_time(file) as path:
            np.savez(path, **arrays)

    def relabel(self):
        with replace_keeping_time(self.folder / "labels.csv") as path:
            table = pd.DataFrame(
                {"sample_id": self.rng.permutation(IDS), "label": np.arange(30) % 3}
            )
            table.to_csv(path, index=False)

    def edit_a_setting(self):
        name, key, first, second = self.random.choice(
            [
                ("a", "probe", {"penalty": 10}, {"penalty": 0.1}),
                ("a", "intervals", False, True),
                ("b", "twonn", {"standardize": True}, {"standardize": False}),
                ("b", "layers", ["x"], ["x", "y"]),
                *[("c", "samples", 8, 12)] * ("c" in self.runs),
            ]
        )
        self.runs[name][key] = second if self.runs[name].get(key) == first else first

    def shorten_the_series(self):
        file = self.any_file()
        if len(list(file.parent.iterdir())) > 1:
            file.unlink()

    def move_the_folder(self):
        """By renaming it, or by a copy that leaves Snakemake's own record behind."""
        new = self.folder.with_name(f"{self.folder.name}_")
        if self.random.random() < 0.5:
            self.folder = self.folder.rename(new)
        else:
            self.folder = shutil.copytree(
                self.folder, new, ignore=shutil.ignore_patterns(".snakemake")
            )

    def force(self):
        self.run(self.random.choice(["--forceall", "--delete-all-output"]))

    def dry_run(self):
        self.replace_a_file()
        before = state_of(self.folder / "results")
        self.run("--dry-run")
        assert state_of(self.folder / "results") == before

    def lose_a_sample(self):
        """Which no run can get past, until the file is restored."""
        file = self.any_file("[ab]/*")
        whole = file.read_bytes()
        np.savez(file, **{name: each[1:] for name, each in np.load(file).items()})
        assert self.agrees_with_a_fresh_folder() == "refused"
        file.write_bytes(whole)

    @property
    def tables(self):
        own = [(name, metric) for name, run in self.runs.items() for metric in run["metrics"]]
        return [*own, ("compare/a--b", "cka")]

    def run(self, *options):
        write_config(self.folder, self.runs, compare=["a", "b"])
        targets = [f"results/{name}/metrics/{metric}.csv" for name, metric in self.tables]
        program = [Path(sys.executable).with_name("layerscope"), "run", "study.yaml"]
        return subprocess.run(
            [*program, *targets, *options], cwd=self.folder, text=True, capture_output=True
        )

    def agrees_with_a_fresh_folder(self):
        done, fresh = self.run(), self.folder.with_name("fresh")
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.copytree(self.folder, fresh, ignore=shutil.ignore_patterns("results", ".snakemake"))
        try:
            with chdir(fresh):
                run_study({"runs": self.runs, "compare": ["a", "b"]})
        except InputError as cause:
            assert done.returncode and str(cause) in done.stderr
            return "refused"
        assert done.returncode == 0, done.stderr[-3000:]
        for name, metric in self.tables:
            ours, theirs = (
                ls.load(each / "results" / name)[metric] for each in (self.folder, fresh)
            )
            same_but_for_rounding(ours, theirs, atol=1e-5)
        for name in self.runs:
            ours, theirs = (
                sorted(file.name for file in each.glob(f"results/{name}/activations/*/*.h5"))
                for each in (self.folder, fresh)
            )
            assert ours == theirs
        return "equal"


ACTIONS = [
    User.replace_a_file,
    User.reorder_samples,
    User.relabel,
    User.edit_a_setting,
    User.shorten_the_series,
    User.move_the_folder,
    User.force,
    User.dry_run,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_actions(tmp_path, seed):
    user = User(tmp_path, seed)
    assert user.agrees_with_a_fresh_folder() == "equal"
    actions = user.random.sample(ACTIONS, len(ACTIONS))
    actions.insert(user.random.randrange(len(actions)), User.lose_a_sample)
    for action in actions:
        print(action.__name__)
        action(user)
        assert user.agrees_with_a_fresh_folder() == "equal"
