"""Opening a run's images or texts, whatever their source."""

from functools import partial
from pathlib import Path

from layerscope.config.sections import Data
from layerscope.data.corpus import Corpus, Item
from layerscope.data.images import folder_corpus
from layerscope.data.stock import builtin_corpus, dataset_corpus
from layerscope.data.text_files import read_column, read_list


def open_corpus(data: Data) -> Corpus:
    if data.images:
        corpus = folder_corpus(Path(data.images).expanduser())
    elif data.texts:
        corpus = _text_corpus(Path(data.texts).expanduser(), data)
    else:
        corpus = builtin_corpus(data) if data.builtin else dataset_corpus(data)
    return (corpus.keeping(read_list(data.classes)) if data.classes else corpus).with_split()


def _text_corpus(path: Path, data: Data) -> Corpus:
    texts, labels = read_column(path, data.column or "text", data.label_column)
    items = [
        Item(
            f"{i + 1}: {' '.join(text[:40].split())}",
            labels[i] if labels else None,
            partial(str, text),
        )
        for i, text in enumerate(texts)
    ]
    return Corpus("text", [], items)
