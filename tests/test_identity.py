"""Rows are paired by the input that they came from, or the pairing is refused or declared."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    PYTHIA,
    TEXTS,
    TINY,
    image_folder,
    run_stages,
    run_study,
    small_llama,
    snakemake,
    stored,
    tiny_vit,
    values,
    write_config,
)
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import layerscope as ls
from layerscope.errors import InputError
from layerscope.identity import Identity, match

IMAGES = torch.randn(60, 3, 16, 16, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(60) // 20
DATA = TensorDataset(IMAGES, CLASSES)
X = np.random.default_rng(0).standard_normal((60, 5)) + 9 * np.eye(5)[CLASSES]
IDS = np.array([f"s{i}" for i in range(60)])
MIXED = np.random.default_rng(1).permutation(60)


def diagonal(matrix):
    return np.diag(matrix.loc["block_01":, "block_01":])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.randoms())
def test_any_order_of_the_same_inputs_is_undone(hashes, random):
    first = Identity(len(hashes), hashes=hashes)
    second = first.take(random.sample(range(len(hashes)), len(hashes)))
    order = match(first, second, "").order or range(len(hashes))
    assert sorted(order) == list(range(len(hashes))) and second.take(order).hashes == hashes


@pytest.mark.parametrize(
    "form", [lambda loader: loader, list, iter], ids=["loader", "list", "iter"]
)
def test_two_captures_over_a_shuffling_loader(form):
    model, loader = tiny_vit(), DataLoader(DATA, 8, shuffle=True)
    a = ls.capture(model, form(loader))
    torch.rand(1)
    b = pickle.loads(pickle.dumps(ls.capture(model, form(loader))))
    assert diagonal(ls.cka_matrix(a, b)) == pytest.approx(1, abs=1e-5)
    assert diagonal(ls.svcca_matrix(a, dict(b), max_components=3)) == pytest.approx(1, abs=1e-4)
    assert ls.cka(a["block_02"], b["block_02"]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffling_loader_gives_its_rows_in_the_order_of_the_dataset(workers):
    model, generator = tiny_vit(), torch.Generator().manual_seed(1)
    loader = DataLoader(DATA, 8, shuffle=True, generator=generator, num_workers=workers)
    before, found = generator.get_state(), ls.capture(model, loader)
    np.testing.assert_allclose(found["block_03"], ls.capture(model, IMAGES)["block_03"], atol=1e-5)
    assert found.labels == [str(y) for y in CLASSES.tolist()]
    assert torch.equal(before, generator.get_state())
    assert ls.capture(model, DataLoader(DATA, 2, sampler=[5, 3, 4])).sample_ids == ["5", "3", "4"]


def test_what_capture_returns_is_a_dict_of_arrays(here):
    found = ls.capture(tiny_vit(), IMAGES)
    x = found["block_01"]
    assert isinstance(found, dict) and type(x - x.mean(0)) is np.ndarray and np.isscalar(x.sum())
    np.savez("a.npz", **found)
    np.testing.assert_array_equal(np.load("a.npz")["block_01"], torch.from_numpy(x))
    assert ls.cka(x, x[MIXED]) == pytest.approx(reference.cka(x, x[MIXED]), abs=1e-6)


def test_different_inputs_are_paired_and_the_result_says_so():
    model, noisy = tiny_vit(), IMAGES + 0.3 * torch.randn(IMAGES.shape)
    clean, expected = ls.capture(model, IMAGES), ls.capture(model, noisy)
    with pytest.warns(RuntimeWarning, match="the inputs differ and were paired by row"):
        by_row = ls.cka_matrix(clean, expected)
    assert "paired by row" in by_row.attrs["pairing"] and "paired by row" in str(by_row)
    assert by_row.loc["block_02", "block_02"] == pytest.approx(
        reference.cka(clean["block_02"], expected["block_02"]), abs=1e-6
    )
    loaders = (DataLoader(TensorDataset(x), 7, shuffle=True) for x in (IMAGES, noisy))
    with pytest.warns(RuntimeWarning, match="paired by name"):
        by_name = ls.cka_matrix(*(ls.capture(model, loader) for loader in loaders))
    np.testing.assert_allclose(by_name, by_row, atol=1e-5)


def test_match_row_takes_rows_as_they_stand():
    a, b = (ls.capture(tiny_vit(), x)["block_02"] for x in (IMAGES, IMAGES[MIXED]))
    assert ls.cka(a, b, match="row") == pytest.approx(reference.cka(a, b), abs=1e-6)


def test_captures_that_cannot_be_paired_are_refused():
    model = tiny_vit()
    with pytest.raises(ValueError, match="some are the same, but under another row"):
        ls.cka_matrix(ls.capture(model, IMAGES[:40]), ls.capture(model, IMAGES[20:]))
    dropping = DataLoader(DATA, 50, sampler=MIXED.tolist(), drop_last=True)
    with pytest.raises(ValueError, match="only one side has"):
        ls.cka_matrix(
            ls.capture(model, DataLoader(DATA, 50, drop_last=True)), ls.capture(model, dropping)
        )
    a, b = ls.capture(model, (IMAGES, CLASSES)[:1]), ls.capture(model, IMAGES[MIXED])
    with pytest.raises(ValueError, match="does not say which"):
        ls.cka_matrix(a, {"kept": b["block_01"], "scaled": 2 * b["block_01"]})
    noisy = ls.capture(model, [(IMAGES[MIXED] + 1, CLASSES[MIXED])])
    for how in ("identity", "row"):
        with pytest.raises(ValueError, match="different labels"):
            ls.cka_matrix(ls.capture(model, [(IMAGES, CLASSES)]), noisy, match=how)


def test_a_text_is_the_same_input_whatever_its_padding():
    model, rng = small_llama(), np.random.default_rng(0)
    texts = [torch.tensor(rng.integers(1, 50, 3 + i % 5)) for i in range(20)]
    ids = torch.nn.utils.rnn.pad_sequence(texts[::-1], batch_first=True)
    padded = ls.capture(model, [{"input_ids": ids, "attention_mask": ids > 0}])
    alone = ls.capture(model, [text[None] for text in texts])
    assert diagonal(ls.cka_matrix(alone, padded)) == pytest.approx(1, abs=1e-5)


def test_data_frames_are_paired_by_their_index():
    frame = pd.DataFrame(X, IDS)
    assert ls.cka(frame, frame.iloc[MIXED]) == pytest.approx(1)


def probe_accuracy(run):
    return values(ls.load(run_stages(run | {"metrics": ["probe"]}).folder)["probe"], "probe")


def test_a_table_of_labels_is_joined_by_id(here):
    np.savez("a.npz", x=X, sample_id=IDS)
    table = pd.DataFrame({"sample_id": IDS, "label": CLASSES}).iloc[MIXED]
    pd.concat([table, table[:1].assign(sample_id="extra")]).to_csv("labels.csv", index=False)
    run = {"activations": "a.npz", "labels": "labels.csv"}
    assert probe_accuracy(run) == [1]
    for broken, message in (
        (table[1:], "has no label for the sample"),
        (pd.concat([table, table[:1].assign(label=7)]), "two different labels"),
        (table.rename(columns={"sample_id": "file"}), "Call it `sample_id`"),
        (table.assign(id=table["sample_id"] + ".png")[["id", "label"]], "Call it `sample_id`"),
    ):
        broken.to_csv("labels.csv", index=False)
        with pytest.raises(InputError, match=message):
            run_stages(run)
    np.savez("a.npz", x=X)
    table.to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match="has no ids to join it by"):
        run_stages(run)


def test_a_series_whose_files_have_their_own_orders(here):
    np.savez("step_1.npz", x=X, sample_id=IDS, label=CLASSES)
    np.savez("step_2.npz", x=X[MIXED], sample_id=IDS[MIXED], label=CLASSES[MIXED])
    results = ls.load(run_stages({"activations": "*.npz", "metrics": ["stability", "pca"]}).folder)
    assert values(results["stability"], "first_to_last") == pytest.approx(1)
    first, second = (
        rows[["sample_id", "label", "value"]] for _, rows in results["pca"].groupby("checkpoint")
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"label": CLASSES.numpy()}, "seem to differ in order"),
        ({"sample_id": IDS}, "follow only one"),
    ],
)
def test_the_labels_setting_switches_off_no_check_of_order(here, arrays, message):
    np.savez("step_1.npz", x=X, **arrays)
    np.savez("step_2.npz", x=X[MIXED], **{name: each[MIXED] for name, each in arrays.items()})
    np.save("labels.npy", CLASSES)
    with pytest.raises(InputError, match=message):
        run_stages({"activations": "*.npz", "labels": "labels.npy"})


def test_ids_that_repeat_cannot_reorder_rows(here):
    for step, order in enumerate((np.arange(60), MIXED)):
        np.savez(f"step_{step}.npz", x=X[order], sample_id=IDS[order // 2])
    with pytest.raises(InputError, match="appears more than once"):
        run_stages({"activations": "*.npz"})


@pytest.mark.hub
def test_line_aligned_texts(here):
    Path("a.txt").write_text("\n".join(TEXTS))
    Path("b.txt").write_text("\n".join(text.upper() for text in TEXTS))
    shared = {"model": {"hf": PYTHIA}, "samples": 25, "metrics": ["cka"], "token_moments": False}
    runs = {name: shared | {"data": {"texts": f"{name}.txt"}} for name in "ab"}
    with pytest.raises(InputError, match=r"runs: \[a, b\], match: row"):
        run_study({"runs": runs, "compare": ["a", "b"]})
    config = {"runs": runs, "compare": [{"runs": ["a", "b"], "match": "row"}]}
    a, b = map(stored, run_study(config).runs.values())
    assert [name.upper() for name in a["sample_id"]] == b["sample_id"]
    table = ls.load("results/compare/a--b")["cka"]
    found = values(table, "cka", pooling="mean", layer_a="block_03", layer_b="block_03")
    assert found == pytest.approx(reference.cka(a["mean"]["block_03"], b["mean"]["block_03"]))
    assert set(table["pairing"]) == {"the inputs differ and were paired by row"}
    for lines in (TEXTS[:-1], ["", *TEXTS]):
        Path("b.txt").write_text("\n".join(lines))
        with pytest.raises(InputError, match="must align line by line"):
            run_study(config)


def numbered_images(folder, images):
    Path(folder).mkdir()
    for i, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{folder}/{i:04d}.png")
    torch.save(tiny_vit().state_dict(), "model.pt")
    model = TINY | {"checkpoints": "model.pt"}
    return {"model": model, "data": {"images": folder}, "metrics": ["cka"]}


def test_unrelated_folders_with_the_same_names(here):
    images = np.random.default_rng(0).integers(256, size=(2, 20, 16, 16), dtype=np.uint8)
    runs = {name: numbered_images(name, each) for name, each in zip("ab", images, strict=True)}
    run_study({"runs": runs, "compare": ["a", "b"]})
    write_config(here, runs, compare=["a", "b"], figures={"formats": ["svg"]})
    snakemake(here)
    said = "inputs differ and were paired by name"
    assert ls.load("results/compare/a--b")["svcca"]["note"].str.contains(said).all()
    assert said in Path("results/compare/a--b/figures/cka_map.svg").read_text()
    assert said in Path("results/report.html").read_text()


def test_the_same_images_under_other_names(here):
    images = np.random.default_rng(0).integers(256, size=(20, 16, 16), dtype=np.uint8)
    runs = {"a": numbered_images("a", images), "b": numbered_images("b", images[::-1])}
    run_study({"runs": runs, "compare": ["a", "b"]})
    table = ls.load("results/compare/a--b")["cka"]
    assert values(table, "cka", layer_a="block_02", layer_b="block_02") == pytest.approx(1)
    assert set(table["pairing"]) == {""}


def test_arrays_from_elsewhere_are_paired_with_the_rows_of_the_data(here):
    images = np.random.default_rng(0).integers(256, size=(20, 16, 16), dtype=np.uint8)
    run = numbered_images("a", images)
    file = stored(run_stages(run, "a"))
    np.savez("b.npz", x=file["mean"]["block_02"][np.argsort(file["sample_id"])])
    runs = {"a": run, "b": {"activations": "b.npz", "pooling": "mean", "metrics": ["cka"]}}
    run_study({"runs": runs, "compare": {"runs": ["a", "b"], "match": "row"}})
    table = ls.load("results/compare/a--b")["cka"]
    assert values(table, "cka", layer_a="block_02") == pytest.approx(1)


def test_one_series_never_spans_different_inputs(here):
    for step, images in enumerate((IMAGES, IMAGES + 1)):
        ls.Recorder(tiny_vit(), images, f"run_{step}").record(step=step)
    with pytest.raises(InputError, match="made from different inputs"):
        run_stages({"activations": "run_*/*.h5"})


def test_a_stored_file_says_which_input_each_row_is(here):
    image_folder("photos", 4)
    shutil.copy("photos/one/1_0.png", "photos/two/copy.png")
    torch.save(tiny_vit().state_dict(), "model.pt")
    run_stages(
        {"model": TINY | {"checkpoints": "model.pt"}, "data": {"images": "photos"}}, measure=False
    )
    with h5py.File("results/run/activations/seed_0/model.h5") as file:
        hashes = dict(zip(file["sample_id"].asstr(), file["sample_hash"], strict=True))
    assert hashes["one/1_0.png"] == hashes["two/copy.png"] and len(set(hashes.values())) == 12


@pytest.mark.parametrize("change", [{}, {"run": "b"}, {"seed": 1}])
def test_two_runs_tables_are_never_drawn_as_one_curve(here, change):
    tables = []
    for name, x in (("a", X), ("b", X[:, :2])):
        np.savez(f"{name}.npz", first=x, second=x**3)
        results = ls.load(
            run_stages({"activations": f"{name}.npz", "metrics": ["twonn"]}, name).folder
        )
        tables.append(results["twonn"])
    with pytest.raises(ValueError, match="several runs"):
        results.plot("twonn_by_layer", pd.concat([tables[0].assign(**change), tables[1]]))
    for table in tables:
        [ax] = results.plot("twonn_by_layer", table).axes
        assert any(list(line.get_ydata()) == list(table["value"]) for line in ax.lines)


def test_a_collate_function_that_sorts_its_batch():
    def by_brightness(samples):
        return torch.stack(sorted(samples, key=torch.sum))

    model = tiny_vit()
    a = ls.capture(model, DataLoader(IMAGES, 8, collate_fn=by_brightness))
    b = ls.capture(model, DataLoader(1.001 * IMAGES, 8, shuffle=True, collate_fn=by_brightness))
    with pytest.warns(RuntimeWarning, match="paired by row"):
        assert ls.cka(a["block_02"], b["block_02"]) > 0.999


def test_a_sampler_that_shuffles_by_epoch():
    model, sampler = tiny_vit(), DistributedSampler(DATA, 1, 0)
    sampler.set_epoch(1)
    found = ls.capture(model, DataLoader(DATA, 8, sampler=sampler))["block_02"]
    np.testing.assert_allclose(found, ls.capture(model, IMAGES)["block_02"], atol=1e-5)


def test_unusual_keys_and_labels():
    class Keyed:
        def __getitem__(self, key):
            return IMAGES[key[0]]

    loader = DataLoader(Keyed(), 2, sampler=[(i, "a") for i in range(4)])
    assert ls.capture(tiny_vit(), loader).sample_ids[3] == "(3, 'a')"
    assert ls.capture(tiny_vit(), [(IMAGES[:2], [torch.ones(1), torch.ones(2)])]).labels is None
