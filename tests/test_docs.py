"""The docs' examples run, their links hold, and released results still open."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference
import reference_page
import torch
import yaml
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
from layerscope.config.loading import check


def blocks(page):
    return re.findall(r"^```(yaml|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.hub
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/how-to/*.md")), ids=lambda page: page.stem)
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
        for pair in study.pairs:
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


def test_a_new_metric_takes_one_module_and_one_line(here):
    (_, module), (_, line) = blocks(ROOT / "CONTRIBUTING.md")
    for name in ("src", "workflow", "profiles", "envs"):
        shutil.copytree(ROOT / name, here / name)
    shutil.copy(ROOT / "Snakefile", here)
    Path("src/layerscope/metrics/norm.py").write_text(module)
    catalog = Path("src/layerscope/config/catalog.py")
    catalog.write_text(catalog.read_text().replace("_ALL = (\n", "_ALL = (\n" + line))
    np.savez("a.npz", x=[[3, 4], [0, 1]])
    write_config(here, {"a": {"activations": "a.npz", "metrics": ["norm"]}})
    snakemake(here, "results/a/figures/norm_by_layer.png", root=here)
    assert values(ls.load("results/a")["norm"], "norm") == [3]


def test_the_reference_is_the_schemas():
    assert reference_page.PAGE.read_text() == reference_page.page()


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_results_of_format_1_open_whole(here):
    from layerscope.config.sections import Model
    from layerscope.models.loading import load_model
    from layerscope.models.weights import weights_hash
    from layerscope.records import read_record
    from layerscope.series import Checkpoint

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
