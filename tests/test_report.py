"""A whole study through Snakemake, and its report in a real browser."""

import shutil

import numpy as np
import pytest
import reference
from support import snakemake, values, write_config

import layerscope as ls

pytestmark = pytest.mark.xdist_group("report")
HOSTILE = [
    "<b>bold</b>",
    "</script><script>document.title='hit'</script>",
    "<img src=x onerror=document.title='hit'>",
    "$5 & 你好",
]
rng = np.random.default_rng(0)
DEEP = [{f"block_{i:02d}": rng.standard_normal((40, 5)) for i in (1, 2, 3)} for _ in range(2)]
WIDE = {"<i>a": rng.standard_normal((40, 9)), "b": DEEP[1]["block_02"] * 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for step, layers in zip((10, 200), DEEP, strict=True):
        np.savez(folder / f"step_{step}.npz", label=HOSTILE * 10, **layers)
    np.savez(folder / "wide.npz", **WIDE)
    runs = {
        "deep": {"activations": "step_*.npz", "metrics": ["cka", "pca"]},
        "wide": {"activations": "wide.npz", "metrics": ["pca"]},
    }
    write_config(
        folder,
        runs,
        compare=["deep", "wide"],
        figures={"only": {"pca": {"size": [4, 2], "dpi": 50}}},
    )
    snakemake(folder)
    return folder


def test_runs_of_different_depth_and_width_compare(folder):
    table = ls.load(folder / "results/compare/deep--wide")["cka"]
    expected = [reference.cka(x, y) for x in DEEP[1].values() for y in WIDE.values()]
    assert values(table, "cka") == pytest.approx(expected, abs=1e-6)


def test_one_figures_look_follows_the_config(folder):
    from PIL import Image

    assert Image.open(folder / "results/deep/figures/pca.png").size == (200, 100)


def test_snakemakes_own_report_has_captions(folder):
    import zipfile

    snakemake(folder, "--report", "snakemake.zip")
    with zipfile.ZipFile(folder / "snakemake.zip") as archive:
        page = archive.read(
            next(name for name in archive.namelist() if name.endswith("report.html"))
        ).decode()
    assert "Grey cells are undefined" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_with_no_network(folder):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True, viewport={"width": 375, "height": 700}).new_page()
        problems = []
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("file:", "data:")) or problems.append(request.url)
            ),
        )
        page.goto((folder / "results/report.html").as_uri())

        def plotted():
            return page.evaluate("[byId('heatmap').data[0].z, byId('points').data[0].x]")

        last = plotted()
        page.locator("#slider").fill("0")
        first = plotted()
        assert page.inner_text("#step") == "step 10" and first[1] != last[1]
        for frame, layers in zip((first, last), DEEP, strict=True):
            assert frame[0][0][1] == pytest.approx(
                reference.cka(layers["block_01"], layers["block_02"]), abs=1e-3
            )
        assert sorted(page.locator("#points .legendtext").all_text_contents()) == sorted(HOSTILE)
        page.locator("#heatmap .nsewdrag").hover(force=True)
        assert "block_02 and block_02: 1" in page.locator("#heatmap .hovertext").text_content()
        page.select_option("#run", label="wide")
        assert "<i>a" in page.inner_text("#points-choice") and page.title() == "Layerscope report"
        assert page.evaluate(
            "[...document.querySelectorAll('a')].every(a => byId(a.getAttribute('href').slice(1)))"
        )
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert problems == []
