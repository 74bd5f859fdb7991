"""Mistakes in a config, the command line, and the shape of the code."""

import ast
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from support import ROOT

from layerscope import cli
from layerscope.errors import InputError
from layerscope.metrics.interface.catalog import FIGURES, METRICS
from layerscope.pipeline.config.loading import load_study
from layerscope.pipeline.planning import code

DEFAULT = ROOT / "config/config.yaml"
CLEAN = """runs:
  étude:
    model: {timm: vit}
    data: {images: my photos/}
    train: {lr: 1e-3}
"""
MODULES = {
    ".".join(p.relative_to(ROOT / "src").with_suffix("").parts)
    for p in (ROOT / "src/layerscope").rglob("[!_]*.py")
}


def load(text, encoding="utf-8"):
    Path("my.yaml").write_bytes(text.encode(encoding))
    return load_study(DEFAULT, [Path("my.yaml")], {})


def test_a_users_runs_replace_the_default_ones(here):
    assert list(load(CLEAN).runs) == ["étude"] and load(CLEAN).runs["étude"].train.lr == 0.001
    assert list(load("figures: {dpi: 300}").runs) == ["vit", "icl", "weekdays", "sizes"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(here, encoding):
    assert load(CLEAN.replace("\n", " \r\n"), encoding) == load(CLEAN)


def test_words_stay_words(here):
    study = load(
        "runs:\n  2024:\n    model: {hf: m}\n    data: {concepts: [no, on, 007, 1:30, 2024-01-02]}"
    )
    assert study.runs["2024"].data.concepts == ["no", "on", "007", "1:30", "2024-01-02"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("train", "trian", "runs.étude: unknown key 'trian'. Did you mean 'train'"),
        ("lr: 1e-3", "epocs: 3", "runs.étude.train: unknown key 'epocs'. Did you mean 'epochs'"),
        ("runs", "run", "Did you mean 'runs'"),
        ("train: {lr: 1e-3}", "metrics: [cak]", "unknown metric 'cak'. Did you mean 'cka'"),
        ("train: {lr: 1e-3}", "pooling: maen", "Did you mean 'mean'"),
        ("train: {lr: 1e-3}", "svcca: {varience: 1}", "Did you mean 'variance'"),
        ("train: {lr: 1e-3}", "metrics: [behaviour]", "`behaviour` does not apply"),
        ("train: {lr: 1e-3}", "samples: 1000000", "less than or equal to 200000"),
        ("train: {lr: 1e-3}", "model: {hf: b}", "line 5: `model` is given twice"),
        ("timm: vit", "timm: vit.in21k", "Add `pretrained: true`"),
        ("1e-3", "fast", "train.lr: Input should be a valid number"),
        ("étude", "a/b", "cannot name a run"),
        ("étude", "..", "cannot name a run"),
        ("    model", "\tmodel", "my.yaml, line 3"),
        ("timm: vit", "timm: vit, hf: b", "exactly one of"),
        ("images: my photos/", "images: p, modulus: 3", "`modulus` does not apply to `images`"),
        ("runs:", "compare: [etude, étude]\nruns:", "Did you mean 'étude'"),
    ],
)
def test_mistakes_are_named(here, old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "preset", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.stem
)
def test_presets_are_valid(preset):
    assert load_study(DEFAULT, [preset], {}).runs


def test_the_full_preset_has_every_shipped_metric():
    runs = load_study(DEFAULT, [ROOT / "config/full.yaml"], {}).runs.values()
    assert {name for run in runs for name in run.chosen_metrics} == METRICS.keys()


def layerscope(*arguments):
    return subprocess.run(
        [sys.executable, "-c", "from layerscope.cli import main; main()", *arguments],
        capture_output=True,
        text=True,
    )


def test_init_writes_once_and_run_finds_it(here):
    assert layerscope("init").returncode == 0
    assert "results/first/run.json" in layerscope("run", "--dry-run").stdout
    Path(cli.DEFAULT_NAME).write_bytes(CLEAN.replace("\n", "\r\n").encode("utf-16"))
    assert "File exists" in layerscope("init").stderr
    failed = layerscope("run")
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert failed.stderr.splitlines()[-1].startswith(
        "Error: runs.étude: data.images: my photos is not a folder"
    )


def reach(module):
    """All that importing the module imports at once, and not later inside a function."""
    found, pending = set(), [module]
    while pending:
        for node in ast.parse(code.source_of(pending.pop()).read_text()).body:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            pending += [name for name in set(names) - found if name in MODULES]
            found |= set(names)
    return found


def packages_behind(module):
    return {name.split(".")[0] for name in reach(module)}


HEAVY = {"torch", "timm", "transformers"}
LAUNCHER = ("cli", "pipeline.config", "pipeline.planning", "pipeline.jobs", "settings")


def within(*packages):
    starts = tuple(f"layerscope.{name}" for name in packages)
    return sorted(name for name in MODULES if name.startswith(starts))


@pytest.mark.parametrize("module", within(*LAUNCHER))
def test_the_launcher_needs_no_numerical_package(module):
    assert not packages_behind(module) & (HEAVY | {"numpy", "pandas", "h5py", "snakemake"})


@pytest.mark.parametrize(
    "module",
    [
        *(
            name
            for name in within("metrics")
            if ".model." not in name and not name.endswith(("sample_means", "removal"))
        ),
        *within("numerics", "reporting", "api.functions", "api.measuring", "api.plotting"),
        *(
            f"layerscope.pipeline.stages.{stage}"
            for stage in (
                "measure",
                "draw",
                "findings",
                "answers",
                "best_match",
                "check_pairing",
                "report",
                "compare",
                "ingest",
                "training_table",
            )
        ),
    ],
)
def test_work_without_a_model_imports_none(module):
    assert not packages_behind(module) & (HEAVY | {"seaborn", "snakemake"})


def test_the_architecture_page_names_every_part():
    parts = [path for path in (ROOT / "src/layerscope").iterdir() if path.name != "__pycache__"]
    page = (ROOT / "docs/architecture.md").read_text()
    assert sum(path.suffix == ".py" for path in parts) <= 6
    packages = [each.parent for each in (ROOT / "src/layerscope").glob("*/**/__init__.py")]
    names = [path.name for path in parts if path.suffix == ".py"] + [
        f"{each.name}/" for each in packages
    ]
    assert [name for name in names if f"{name}`" not in page] == []


def test_the_catalog_names_real_code():
    for name, metric in METRICS.items():
        real = import_module(metric.module).METRIC
        assert replace(real, settings=metric.settings) == metric and metric.name == name
        assert real.settings().model_dump() == metric.settings().model_dump()
    for _, figure in FIGURES.values():
        module, function = figure.draw.split(".")
        assert (
            f"def {function}("
            in code.source_of(f"layerscope.reporting.figures.{module}").read_text()
        )
