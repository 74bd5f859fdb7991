"""Image folders and text files, as people really have them."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import (
    DISTILBERT,
    GPT2,
    TINY,
    digits,
    image_folder,
    run_stages,
    stored,
    tiny_llama,
    tiny_vit,
)

import layerscope as ls
from layerscope.data import images
from layerscope.data.folders import splits
from layerscope.data.images import read_image
from layerscope.data.sources import open_corpus
from layerscope.data.text_files import read_list
from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.pipeline.planning.inputs import data_digest
from layerscope.settings.sections import Data


def corpus(**data):
    return open_corpus(Data(**data))


def texts_and_labels(name):
    items = corpus(texts=name).validation
    return [item.load() for item in items], [item.label for item in items if item.label] or None


def test_class_folders_get_one_stratified_split(here):
    image_folder("photos")
    first, second = corpus(images="photos"), corpus(images="photos")
    assert Counter(item.label for item in first.validation) == {"zero": 4, "one": 4, "two": 4}
    assert [item.id for item in first.validation] == [item.id for item in second.validation]
    assert not {item.id for item in first.train} & {item.id for item in first.validation}


def test_a_class_that_val_lacks_keeps_one_class_map(here):
    image_folder("photos/train", 8)
    image_folder("photos/val", 4, start=8)
    shutil.rmtree("photos/val/one")
    plan = run_stages(
        {"model": TINY, "data": {"images": "photos"}, "train": {"epochs": 1}}, measure=False
    )
    assert json.loads(Path(plan.trained()[0]).read_text())["records"][1]["classes"] == [
        "one",
        "two",
        "zero",
    ]
    assert all(name.startswith("val/") for name in stored(plan, "epoch_001")["sample_id"])


def test_a_flat_folder_with_clutter_and_too_few_samples(here, capsys):
    image_folder("photos", 6, classes=["."], suffix="JPG")
    for clutter in ("._0_1.JPG", "README.md", "__MACOSX/a.jpg", ".cache/b.png"):
        Path("photos", clutter).parent.mkdir(exist_ok=True)
        Path("photos", clutter).write_text("not an image")
    torch.save(tiny_vit().state_dict(), "model.pt")
    run = {"model": TINY | {"checkpoints": "model.pt"}, "data": {"images": "photos"}}
    file, said = stored(run_stages(run, measure=False)), capsys.readouterr().err
    assert len(file["sample_id"]) == 6 and "label" not in file
    assert (
        "ignored 4" in said
        and "there are 6 to draw from: using all" in said
        and "will take about" in said
    )
    with pytest.raises(InputError, match="`semantic` does not apply"):
        run_stages(run | {"metrics": ["semantic"]})


def test_images_are_read_as_a_viewer_shows_them(here):
    grey = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1))
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    image.save("png.JPEG", "PNG")
    image.convert("CMYK").save("cmyk.jpg", quality=100)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save("alpha.png")
    image.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=100)
    for path in Path().iterdir():
        np.testing.assert_allclose(
            images.read_image(path), np.dstack([grey] * 3), atol=2, err_msg=path.name
        )


@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_broken_image_is_named_before_training(here, kept):
    image_folder("photos", 10)
    os.truncate("photos/one/1_3.png", int(kept * Path("photos/one/1_3.png").stat().st_size))
    with pytest.raises(InputError, match=r"one/1_3\.png cannot be read"):
        run_stages({"model": TINY, "data": {"images": "photos"}, "train": {"epochs": 1}})
    assert not Path("results/run/checkpoints").exists()


def test_an_oversized_image_is_refused_unread(here):
    Path("huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(InputError, match="more than 250,000,000 pixels"):
        images.read_image(Path("huge.pgm"))


def test_a_changed_image_is_noticed_and_a_touched_one_is_not(here):
    image_folder("photos", 3, suffix="bmp")

    def key():
        return data_digest(Data(images="photos"))

    keys = [key()]
    Path("photos/one/1_0.bmp").touch()
    assert key() == keys[0]
    for change in (
        lambda: shutil.copy2("photos/one/1_1.bmp", "photos/one/1_0.bmp"),
        lambda: Path("photos/one/1_1.bmp").unlink(),
        lambda: image_folder("photos", 4),
    ):
        change()
        keys.append(key())
    assert len(set(keys)) == 4


def test_mnist_is_mlxtends():
    found = corpus(builtin="mnist")
    assert (len(found.train), len(found.validation)) == (4000, 1000)
    item = found.validation[500]
    np.testing.assert_array_equal(item.load(), digits()[0][int(item.id.split("/")[1])])


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(),
    reason="needs Debian's dataset-fashion-mnist",
)
def test_fashion_mnist_with_chosen_classes(here):
    found = corpus(builtin="fashion_mnist", root="cache", classes=["Bag", "Coat"])
    assert (len(found.train), len(found.validation), found.classes) == (
        12_000,
        2000,
        ["Bag", "Coat"],
    )


def test_cifar_in_torchvisions_format(here, monkeypatch):
    import pickle

    from torchvision.datasets import cifar

    Path("cifar-10-batches-py").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    for name, _ in [*cifar.CIFAR10.train_list, *cifar.CIFAR10.test_list, ("batches.meta", "")]:
        Path("cifar-10-batches-py", name).write_bytes(
            pickle.dumps({"data": pixels, "labels": [1, 0], "label_names": ["cat", "ship"]})
        )
    # These are not the published files.
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    item = corpus(builtin="cifar10", root=".").validation[0]
    assert item.label == "ship"
    np.testing.assert_array_equal(item.load(), pixels[0].reshape(3, 32, 32).transpose(1, 2, 0))


def test_hugging_face_datasets_from_disk(here):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"])
    )
    part = datasets.Dataset.from_dict(
        {"image": [Image.fromarray(x) for x in digits()[0][:6]], "label": [0, 1] * 3}, features
    )
    datasets.DatasetDict(train=part, test=part).save_to_disk("pictures")
    torch.save(tiny_vit().state_dict(), "model.pt")
    file = stored(
        run_stages(
            {"model": TINY | {"checkpoints": "model.pt"}, "data": {"dataset": "pictures"}},
            measure=False,
        )
    )
    assert dict(zip(file["sample_id"], file["label"], strict=True)) == {
        f"test/{i}": "ab"[i % 2] for i in range(6)
    }
    datasets.Dataset.from_dict({"sentence": ["x y", "z"]}).save_to_disk("words")
    assert [item.load() for item in corpus(dataset="words", column="sentence").validation] == [
        "x y",
        "z",
    ]


CLEAN = (["café, 好", 'say "hi"', "two\nlines"], ["NA", "007", "=1+1"])
CSV = 'text,label\n"café, 好",NA\n"say ""hi""",007\n"two\nlines",=1+1\n'
TSV = CSV.replace(",", "\t").replace("\t 好", ", 好")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r").strip().encode()),
        ("a.csv", ("sep=;\n" + TSV.replace("\t", ";") + ";\n\n").encode()),
        ("a.csv", ("My reviews,\n,\n" + CSV.replace("text,label", " Text , LABEL,")).encode()),
        ("a.tsv", TSV.encode()),
        ("a.txt", TSV.replace("\n", "\r\n").encode("utf-16")),
        (
            "a.jsonl",
            "\r\n\r\n".join(
                json.dumps({"text": t, "label": y}) for t, y in zip(*CLEAN, strict=True)
            ).encode("utf-8-sig"),
        ),
    ],
)
def test_tables_however_saved(here, name, content):
    Path(name).write_bytes(content)
    assert texts_and_labels(name) == CLEAN


def test_unquoted_tsv_and_plain_lines(here):
    Path("a.tsv").write_text('text\tlabel\n"Great" film\ta\n"so so\tb\n')
    assert texts_and_labels("a.tsv") == (['"Great" film', '"so so'], ["a", "b"])
    Path("a.tsv").write_text("text\nGood, but slow\n")
    assert texts_and_labels("a.tsv") == (["Good, but slow"], None)
    Path("a.txt").write_bytes("one, two \r\n\r\n007\r\n".encode("utf-8-sig"))
    assert (
        texts_and_labels("a.txt")
        == (read_list("a.txt", ["concept"]), None)
        == (["one, two", "007"], None)
    )


@pytest.mark.parametrize(
    "content, message",
    [
        ("text,label\ncafé,a\n".encode("cp1252"), "line 2.*Save the file as UTF-8"),
        (b"text,label\ngood, but long,a\n", "line 2: more cells than columns"),
        (b"text,label\nfine,a\nno label,\n", "line 3: `label` is empty"),
        (b'text,label\n"open,a\nnext,b\n', "line 3"),
        (b"review,stars\nfine,5\n", "set `data.column`"),
        (b"text,label\n", "no rows"),
    ],
)
def test_ambiguous_tables_name_the_cause(here, content, message):
    Path("a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        texts_and_labels("a.csv")


@pytest.mark.hub
def test_long_texts_are_cut_and_long_prompts_refused(here, capsys):
    model = {"hf": tiny_llama("llama"), "args": {"max_position_embeddings": 40}}
    Path("a.txt").write_text("word " * 100 + "\nshort one\n" + "other " * 50)
    run_stages({"model": model, "data": {"texts": "a.txt"}}, measure=False)
    assert "Cut 2 of 3 texts to 40 tokens" in capsys.readouterr().err
    with pytest.raises(InputError, match="tokens and the model takes 40"):
        run_stages({"model": model, "data": {"task": "modular"}})


@pytest.mark.hub
def test_a_text_of_one_token_has_no_mean(here):
    Path("a.txt").write_text("cat\nthe dog\n")
    with pytest.raises(InputError, match=r"pooling: \[last\]"):
        run_stages({"model": {"hf": GPT2}, "data": {"texts": "a.txt"}})


def test_labels_stay_text_in_tables_and_figures(here):
    labels = ["NA", "007", "$5", "$\\frac$", "<b>", "=1+1", "'=x", "-3", "_hidden", "你好"]
    np.savez("a.npz", x=np.random.default_rng(0).standard_normal((30, 4)), label=labels * 3)
    results = ls.load(run_stages({"activations": "a.npz", "metrics": ["pca"]}).folder)
    assert list(results["pca"]["label"]) == labels * 3
    assert ",'=1+1" in Path("results/run/metrics/pca.csv").read_text()
    figure = results.plot("pca")
    figure.savefig("pca.svg")
    assert sorted(text.get_text() for text in figure.legends[0].texts) == sorted(labels)


def test_split_folders_with_longer_names():
    names = [f"seg_{part}/{label}/1.jpg" for part in ("train", "test") for label in ("sea", "hill")]
    assert [sorted(part.values()) for part in splits(Path(), names)] == [["hill", "sea"]] * 2
    classes, none = splits(Path(), ["bullet_train/1.jpg", "test_tube/1.jpg"])
    assert list(classes.values()) == ["bullet_train", "test_tube"] and not none
    with pytest.raises(InputError, match="has none of the classes in train, but 'images'"):
        splits(Path(), ["train/cat/images/1.jpg", "val/images/1.jpg"])


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_images_with_no_fixed_white_are_refused(here, kind):
    Image.fromarray(np.ones((4, 4), kind)).save("scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif .* 32-bit"):
        read_image(Path("scan.tif"))


@pytest.mark.hub
def test_a_text_that_has_its_special_tokens_gets_no_second_ones():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    marked, plain = Reader(tokenizer, 99).texts(["[CLS] a good film [SEP]", "a good film"], None)
    assert marked == plain == tokenizer("a good film")["input_ids"]
