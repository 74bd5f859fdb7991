"""The docs' examples run, their links hold, and released results still open."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import nbformat
import numpy as np
import pytest
import reference
import reference_page
import torch
import yaml
from nbclient import NotebookClient
from support import (
    ROOT,
    image_folder,
    run_stages,
    run_study,
    snakemake,
    text_table,
    tiny_vit,
    values,
    write_config,
)

import layerscope as ls
from layerscope.pipeline.config.loading import check

# test_own_code.py and test_questions.py take these pages through the command.
ELSEWHERE = "own-model", "best-layer", "pruning", "collapse", "what-changed"
HOW_TO = sorted(page for page in ROOT.glob("docs/how-to/*.md") if page.stem not in ELSEWHERE)


def blocks(page):
    return re.findall(r"^```(yaml|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.hub
@pytest.mark.parametrize("page", HOW_TO, ids=lambda page: page.stem)
def test_how_to(here, page):
    image_folder("photos", 4)
    text_table("reviews.csv")
    Path("animals.csv").write_text(
        "input,label\n"
        + "".join(
            f"{x},{y}\n"
            for y, xs in (("bird", "owl hen duck crow"), ("fish", "cod eel pike carp"))
            for x in xs.split()
        )
    )
    Path("ckpts").mkdir()
    for epoch in (1, 2) if page.stem == "checkpoints" else ():
        model = tiny_vit(epoch, img_size=224, patch_size=16, embed_dim=192, depth=12, num_heads=3)
        torch.save(model.state_dict(), f"ckpts/epoch_{epoch}.pt")
    variables, ran = {}, 0
    for language, text in blocks(page):
        if language == "python":
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
            exec(text, variables)
            continue
        config = yaml.safe_load(text)
        study = run_study(config)
        for plan in study.runs.values():
            assert all(
                table["value"].notna().any()
                for key, table in ls.load(plan.folder).items()
                if key in ("cka", "order", "behaviour")
            )
            ran += 1
        for pair in study.comparisons:
            assert set(ls.load(f"results/compare/{pair}")["cka"]["pooling"]) == {"mean"}
    assert ran


def test_the_example_of_a_figures_look():
    [(_, text)] = blocks(ROOT / "docs/config.md")
    look = check(yaml.safe_load(text) | {"runs": {"a": {"activations": "a.npz"}}}).figures.look(
        "cka_heatmap"
    )
    figure = ls.load(ROOT / "tests/format_1/vit").plot("cka_heatmap", **look)
    [ax, _] = figure.axes
    assert list(figure.get_size_inches()) == [3.3, 2.8] and not ax.get_title()
    assert (ax.images[0].cmap.name, ax.images[0].get_clim()) == ("magma", (0.2, 1))
    assert ax.xaxis.label.get_fontfamily() == ["serif"]
    with pytest.raises(ValueError, match="Did you mean 'DejaVu Serif'"):
        ls.load(ROOT / "tests/format_1/vit").plot("cka_heatmap", rc={"font.family": "DejaVu Serf"})


def test_a_figure_keeps_its_look_when_the_user_saves_it(here):
    figure = ls.load(ROOT / "tests/format_1/vit").plot("cka_adjacent", palette=["#123456", "red"])
    figure.savefig("mine.svg")
    assert "#123456" in Path("mine.svg").read_text()


def test_a_new_metric_takes_one_module(here):
    [(_, module)] = blocks(ROOT / "CONTRIBUTING.md")
    for name in ("src", "workflow", "profiles", "envs"):
        shutil.copytree(ROOT / name, here / name)
    shutil.copy(ROOT / "Snakefile", here)
    Path("src/layerscope/metrics/norm.py").write_text(module)
    np.savez("a.npz", x=[[3, 4], [0, 1]])
    write_config(here, {"a": {"activations": "a.npz", "metrics": ["norm"], "norm": {"power": 1}}})
    snakemake(here, "results/a/figures/norm_by_layer.png", root=here)
    assert values(ls.load("results/a")["norm"], "norm") == [4]
    code = "import layerscope as ls; print(ls.measure([[3, 4], [0, 1]], 'norm').value[0])"
    printed = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": "src"})
    assert float(printed) == 3


@pytest.mark.parametrize("path", reference_page.PAGES, ids=lambda path: path.stem)
def test_generated_pages_are_current(path):
    assert path.read_text() == reference_page.PAGES[path](), "run `make docs`"


@pytest.mark.parametrize("name", ls.__all__)
def test_each_public_docstring_has_an_example_that_runs(here, name):
    shutil.copytree(ROOT / "tests/format_1", "results")
    text = inspect.getdoc(getattr(ls, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
    arguments = inspect.signature(getattr(ls, name)).parameters
    assert [
        each for each in arguments if not re.search(rf"^(\*\*|\w+, )?{each}\b", text, re.M)
    ] == []


@pytest.mark.hub
def test_the_readmes_example_shows_an_interval(here):
    [text] = (text for language, text in blocks(ROOT / "README.md") if language == "python")
    exec(text, variables := {})
    table = variables["table"]
    assert ((table["low"] < table["value"]) & (table["value"] < table["high"])).any()


@pytest.mark.hub
def test_the_tutorial_notebook(here):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=600).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    figures = [any("image/png" in each.get("data", ()) for each in cell.outputs) for cell in cells]
    assert figures[0] and sum(figures) >= 3
    assert len([line for line in cells[0].source.splitlines() if line]) <= 10


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_results_of_format_1_open_whole(here):
    from layerscope.models.loading import load_model
    from layerscope.models.weights import weights_hash
    from layerscope.settings.sections import Model
    from layerscope.storage.checkpoints import read_record
    from layerscope.storage.series import Checkpoint

    folder = ROOT / "tests/format_1/vit"
    old, files = ls.load(folder), str(folder / "activations/seed_0/*.h5")
    new = ls.load(run_stages({"activations": files, "metrics": ["cka", "token_covariance"]}).folder)
    for name in ("cka", "token_covariance"):
        assert list(new[name]["value"]) == pytest.approx(
            list(old[name]["value"]), abs=1e-6, nan_ok=True
        )
    with h5py.File(folder / "activations/seed_0/epoch_001.h5") as file:
        expected = reference.cka(file["mean/block_01"][:], file["mean/block_02"][:])
    assert values(
        old["cka"], "cka", checkpoint=1, pooling="mean", layer_a="block_01", layer_b="block_02"
    ) == pytest.approx(expected, abs=1e-6)
    assert len(old["findings"]) and old.plot("token_covariance_grid").axes
    [path] = folder.glob("checkpoints/*/seed_0/epoch_001.safetensors")
    record = read_record(path)
    model = load_model(
        Model(**record["model"]), Checkpoint(path=str(path)), torch.device("cpu")
    ).module
    assert weights_hash(model.state_dict()) == record["weights"]
