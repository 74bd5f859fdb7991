"""Opening a run's images or texts, whatever their source."""

from copy import copy
from functools import partial
from pathlib import Path

from layerscope.data.chat import Input, as_input, opening
from layerscope.data.corpus import Corpus, Item
from layerscope.data.images import folder_corpus
from layerscope.data.stock import builtin_corpus, dataset_corpus
from layerscope.data.text_files import is_table, read_lines, read_list, read_table, require_table
from layerscope.settings.sections import Data

CLASS_COLUMNS = "class", "classes", "class_name", "label", "name"


def open_corpus(data: Data) -> Corpus:
    if data.images:
        corpus = folder_corpus(Path(data.images).expanduser())
    elif data.texts:
        corpus = _text_corpus(Path(data.texts).expanduser(), data)
    else:
        corpus = builtin_corpus(data) if data.builtin else dataset_corpus(data)
    if data.classes:
        corpus = corpus.keeping(read_list(data.classes, CLASS_COLUMNS, corpus.classes))
    return corpus.with_split()


def _text_corpus(path: Path, data: Data) -> Corpus:
    keys = [data.column] if data.column else ["text", "messages"]
    read = require_table if data.target_column or is_table(path, data.label_column) else read_table
    inputs: dict[int, Input]
    if table := read(path, keys, data.label_column):
        places = (f"{path}, line {line}" for line, _ in table.records)
        inputs = dict(enumerate(map(as_input, table.cells(table.key), places, strict=True)))
        labels = table.labels(data.label_column)
        targets = table.texts(data.target_column.lower()) if data.target_column else None
    else:
        inputs, labels, targets = dict(read_lines(path)), None, None
    items = [
        Item(
            f"{i + 1}: {opening(given)}",
            labels[i] if labels else None,
            partial(copy, given),
            row,
            i,
            targets[i] if targets else None,
        )
        for i, (row, given) in enumerate(inputs.items())
    ]
    return Corpus("text", [], items)
