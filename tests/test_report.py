"""A whole study through Snakemake, and its report in a real browser."""

import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import reference
from support import SMALL, run_to_report, snakemake, values, write_config

import layerscope as ls
from layerscope.storage.checkpoints import read_record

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


@contextmanager
def opened(folder, width=1280, **options):
    """The report in Chromium, with no network. It must raise no error and fit the screen."""
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        size = {"width": width, "height": 800}
        page, problems = browser.new_context(offline=True, viewport=size, **options).new_page(), []
        page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        local = "file:", "data:", "blob:", "about:"
        page.on("request", lambda each: each.url.startswith(local) or problems.append(each.url))
        page.goto((folder / "results/report.html").resolve().as_uri())
        page.wait_for_selector("#plot[data-shows]")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.title() == "Layerscope report" and problems == []


def choose(page, **choices):
    for name, label in choices.items():
        page.select_option(f"#{name}" if name in ("run", "table") else f"#by-{name}", label=label)
        page.evaluate("draw()")


def slide(page, place):
    page.locator("#slider").fill(str(place))
    page.evaluate("draw()")


def test_the_explorer_shows_values_intervals_and_chance(folder):
    with opened(folder) as page:
        for place, layers in enumerate(DEEP):
            slide(page, place)
            expected = reference.cka(layers["block_01"], layers["block_02"])
            assert page.evaluate("byId('plot').data[0].z[0][1]") == pytest.approx(
                expected, abs=1e-5
            )
        assert page.inner_text("#step") == "step 200"
        page.locator("#plot .nsewdrag").hover(force=True, position={"x": 30, "y": 30})
        hover = page.locator("#plot .hovertext").text_content()
        assert all(part in hover for part in ("block_03 and block_01", "95% interval", "chance"))
        choose(page, run="deep vs wide")
        assert page.locator("#plot .ytitle").text_content() == "Layer of deep"
        assert "We compared every layer of deep" in page.inner_text("#method")
        assert page.locator("#run option").all_text_contents() == ["deep", "wide", "deep vs wide"]


def test_labels_stay_text_and_a_hidden_one_stays_hidden(folder):
    with opened(folder) as page:
        choose(page, table="pca")
        assert sorted(page.locator("#plot .legendtext").all_text_contents()) == sorted(HOSTILE)
        page.locator("#plot .legendtoggle").first.click()
        page.wait_for_function("byId('plot').data[0].visible === 'legendonly'")
        box = page.locator("#plot .nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 50, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 250, box["y"] + 200, steps=4)
        page.mouse.up()
        state = "[byId('plot')._fullData[0].visible, byId('plot')._fullLayout.xaxis.range]"
        before, points = page.evaluate(state), page.evaluate("byId('plot').data[1].x")
        slide(page, 0)
        assert page.evaluate(state) == before and page.evaluate("byId('plot').data[1].x") != points
        choose(page, run="wide")
        assert "<i>a" in page.inner_text("#by-layer")


def test_the_controls_name_the_plot_after_going_back(folder):
    with opened(folder) as page:
        choose(page, run="wide")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("#plot[data-shows]")
        run = page.locator("#run option:checked").inner_text()
        assert page.get_attribute("#plot", "data-shows").startswith(f"results/{run}/")


def test_a_figure_is_enlarged_and_saved_with_its_numbers(folder):
    with opened(folder) as page:
        small = page.locator("[id='of/deep/cka_heatmap'] img")
        small.click()
        viewer = page.locator("#viewer")
        assert viewer.locator("img").bounding_box()["width"] > 1.4 * small.bounding_box()["width"]
        assert "results/deep/figures/cka_heatmap.pdf" in viewer.inner_text()
        saved = []
        for text in ("Save the figure", "cka.csv"):
            with page.expect_download() as download:
                viewer.get_by_text(text).click()
            saved.append(download.value.path())
        assert (
            saved[0].read_bytes() == (folder / "results/deep/figures/cka_heatmap.png").read_bytes()
        )
        table = ls.load(folder / "results/deep")["cka"]
        assert list(pd.read_csv(saved[1])["value"]) == pytest.approx(list(table["value"]), rel=1e-5)
        page.keyboard.press("Escape")
        claim = page.locator("[id='of/deep/claim/cka_falls']")
        assert "fall in mean CKA between blocks through training is" in claim.inner_text()
        claim.get_by_text("cka_by_epoch").click()
        viewer.get_by_text("CKA between layers falls through training.").click()
        assert not viewer.is_visible() and page.url.endswith("claim/cka_falls")
        targets = (
            "[...document.querySelectorAll('a[href^=\"#\"]')].every(a => byId(a.hash.slice(1)))"
        )
        assert page.evaluate(targets)


def test_on_a_phone_and_with_the_keyboard(folder):
    with opened(folder, 390, has_touch=True, is_mobile=True) as page:
        assert page.evaluate("byId('plot').layout.dragmode") is False
        page.locator("#method").scroll_into_view_if_needed()
        assert page.locator("nav").bounding_box()["y"] == 0
        inches = "parseFloat(image.closest('figure').style.getPropertyValue('--inches'))"
        widths = f"[...document.images].filter(i => i.width).map(image => image.width / {inches})"
        assert min(page.evaluate(widths)) >= 79  # pixels per inch: text of 8 points gets 9
        page.locator("#slider").focus()
        page.keyboard.press("ArrowLeft")
        page.locator("#values summary").press("Enter")
        expected = reference.cka(DEEP[0]["block_01"], DEEP[0]["block_02"])
        cells = page.locator("#rows tr").nth(2).locator("td").all_inner_texts()
        assert cells[:3] == ["10", "block_01", "block_02"]
        assert float(cells[3]) == pytest.approx(expected, abs=1e-5)


def test_the_method_gives_the_settings_in_effect(here):
    model = {
        "timm": "vit_tiny_patch16_224",
        "args": SMALL | {"in_chans": 1, "patch_size": 8, "depth": 2},
    }
    train = {"epochs": 1, "seeds": [0, 1], "batch_size": 1000}
    run = {"model": model, "data": {"builtin": "mnist"}, "train": train, "samples": 2000}
    run_to_report({"runs": {"vit": run | {"metrics": ["cka"]}}, "compare": ["vit"]})
    with opened(here) as page:
        text = page.locator("#method").text_content()
        weights = read_record(next(here.glob("results/vit/checkpoints/*/seed_1/epoch_001.*")))[
            "weights"
        ]
        for part in (
            "1,000 samples from the data set mnist",
            "samples: 1000",
            "flip: false",
            weights,
        ):
            assert part in text
        assert "with 2 seeds" in text and "flips" not in text
        assert "vit_tiny_patch16_224 with" in page.inner_text("#summary")
        choose(page, table="cka", seed="1", statistic="cka_debiased", pooling="cls")
        assert "not shown: pos_embed: the layer is the same" in page.inner_text("#omissions")
        assert "seeds of vit" in page.inner_text("nav")


@pytest.mark.models
def test_a_long_series_and_a_deep_model(here):
    for step in range(100):
        layers = {f"block_{i:02d}": rng.standard_normal((300, 8)) for i in range(1, 16)}
        np.savez(f"long_step_{step}.npz", label=np.arange(300) % 3, **layers)
    walk = rng.standard_normal((130, 60, 6)).cumsum(axis=0)
    np.savez("deep.npz", **{f"model.layers.{i}.self_attn": x for i, x in enumerate(walk)})
    runs = {
        "long": {"activations": "long_*.npz"},
        "deep": {"activations": "deep.npz", "metrics": ["cka", "twonn"]},
    }
    run_to_report({"runs": runs})
    assert (here / "results/report.html").stat().st_size < 15e6
    with opened(here) as page:
        assert "of the table's 100 checkpoints" in page.inner_text("#omissions")
        assert page.inner_text("#step") == "step 99"
        choose(page, run="deep")
        assert page.evaluate("byId('plot').data[0].z.length") == 130
        assert page.evaluate("document.body.scrollHeight") < 6000
