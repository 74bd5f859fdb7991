"""Mistakes in a config, the command line, and the shape of the code."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from layerscope import cli
from layerscope.config.catalog import FIGURES, METRICS
from layerscope.config.loading import load_study
from layerscope.errors import InputError
from layerscope.planning import code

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
    documented = set(
        re.findall(r"^\| `(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    )
    assert (
        {name for run in runs for name in run.chosen_metrics}
        >= documented
        > {"cka", "optimization"}
    )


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


def part(name):
    return name.split(".")[name.startswith("layerscope.")]


LEVELS = [
    {"errors", "__version__"},
    {
        "files",
        "layers",
        "series",
        "locking",
        "disk",
        "allowance",
        "config",
        "contents",
        "receipts",
        "identity",
        "rows",
    },
    {"numerics", "measuring", "pairs", "records", "summaries", "tables"},
    {"store", "row_cache", "data", "metrics"},
    {"models", "figures", "findings", "report", "jobs"},
    {"training", "observatories"},
    {"stages", "planning", "api", "recording", "recorded_series", "results", "cli"},
]
LEVEL = {name: i for i, names in enumerate(LEVELS) for name in names}
HEAVY = {"torch", "timm", "transformers"}
NEVER = {
    **dict.fromkeys(
        ("config", "planning", "cli", "jobs"), HEAVY | {"numpy", "pandas", "h5py", "stages"}
    ),
    **dict.fromkeys(("metrics", "numerics", "api"), HEAVY | {"pathlib", "store", "config"}),
    **dict.fromkeys(("figures", "findings"), HEAVY | {"metrics"}),
    "stages": {"planning"},
}


@pytest.mark.parametrize("module", sorted(MODULES))
def test_imports_go_one_way(module):
    own = [name for name in code.read_module(module).imports if name.startswith("layerscope.")]
    assert [name for name in own if LEVEL[part(name)] > LEVEL[part(module)]] == []
    assert {part(name) for name in reach(module)} & (
        NEVER.get(part(module), set()) | {"snakemake"}
    ) == set()


@pytest.mark.parametrize(
    "stage", ["measure", "draw", "judge", "report", "compare", "ingest", "scores"]
)
def test_jobs_without_a_model_import_none(stage):
    assert not {part(name) for name in reach(f"layerscope.stages.{stage}")} & HEAVY


def test_the_catalog_names_real_code():
    for name, metric in METRICS.items():
        assert name == "training" or metric.module in MODULES
    for _, figure in FIGURES.values():
        module, function = figure.draw.split(".")
        assert f"def {function}(" in code.source_of(f"layerscope.figures.{module}").read_text()
