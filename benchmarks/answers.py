"""What each answer costs, and how well the shortlist of `pruning` does."""

from itertools import product

import numpy as np
import torch
from support import SMOLLM

import layerscope as ls
from benchmarks.layers import LARGE, SMALL, named, synthetic, ten_classes
from benchmarks.populations import fortunes
from benchmarks.timing import cost, header, line, ratio

TOKENS = 24


def answers():
    header("Answer", named(SMALL), named(LARGE))
    cells = {}
    for shape in (SMALL, LARGE):
        layers, labels = synthetic(shape), ten_classes(shape)
        later = {name: np.tanh(x) for name, x in layers.items()}
        tables = {
            "`best_layer`": lambda: ls.measure(layers, "probe", labels=labels),
            "`collapse`, 4 checkpoints": lambda: ls.measure([layers, later] * 2, "spectrum"),
            "`most_changed`": lambda: ls.measure(layers, "cka", other=later),
        }
        for name, table in tables.items():
            cells.setdefault(name, []).append(cost(lambda: ls.answer(table()), 1))
    for name, costs in cells.items():
        line(name, *costs)


def language_model(name, topic, count):
    """Texts of one length, so that the plain pass wastes nothing on padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = (tokenizer(text)["input_ids"] for text, _ in fortunes([topic]))
    ids = torch.tensor([each[:TOKENS] for each in tokens if len(each) >= TOKENS][:count])
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), ids


def pruning():
    header("Model", "Texts", "Runs", "`pruning` and its answers", "A plain pass for each", "Ratio")
    for name, count in product(("distilbert/distilgpt2", SMOLLM), (16, 128)):
        model, ids = language_model(name, "science", count)
        depth = model.config.num_hidden_layers
        runs = sum(depth - n + 1 for n in range(1, depth // 2 + 1))
        ours = cost(lambda: ls.answer(ls.measure(model, "pruning", batches={"input_ids": ids})), 0)
        with torch.no_grad():
            plain = min(
                (
                    cost(
                        lambda: [model(x, labels=x, use_cache=False).loss for x in ids.split(size)]
                    )
                    for size in (16, 64)
                ),
                key=lambda each: each.seconds,
            )
        plain.seconds *= runs
        line(name, count, runs, ours, f"{plain.seconds:,.1f} s", ratio(plain, ours))


def shortlist():
    """The shortlist was designed on the topic `science`, so it is judged on another."""
    header("Runs that are measured", "Best run", "Ties with it", "Neither", "Largest excess loss")
    model, ids = language_model(SMOLLM, "computers", 128)
    every, short = (
        ls.measure(model, "pruning", batches={"input_ids": ids}, **settings)
        .set_index(["statistic", "blocks", "layer_a"])
        .sort_values("value")
        for settings in ({"shortlist": None}, {})
    )
    costs = every.loc["loss_change"]
    best = costs["value"].groupby("blocks").idxmin()
    for name, listed in (
        ("The shortlist", short.loc["loss_change"]),
        ("The three of least angular distance", every.loc["angular_distance"]),
    ):
        listed = listed.groupby("blocks").head(3).index
        chosen = costs.loc[listed, "value"].groupby("blocks").idxmin()
        gaps = [
            ls.difference(costs.loc[a], costs.loc[b]).iloc[0]
            for a, b in zip(chosen, best, strict=True)
        ]
        same, clear = int((chosen == best).sum()), sum(gap["low"] > 0 for gap in gaps)
        line(name, same, len(gaps) - same - clear, clear, f"{max(g['value'] for g in gaps):.2f}")
