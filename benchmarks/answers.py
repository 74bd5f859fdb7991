"""What each answer costs, and how well the shortlist of `pruning` does."""

import numpy as np
import torch
from support import SMOLLM

import layerscope as ls
from benchmarks.layers import LARGE, SMALL, named, synthetic, ten_classes
from benchmarks.populations import fortunes
from benchmarks.timing import cost, header, line, ratio

TOKENS = 24
TOPICS = ["science", "computers", "literature"]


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
    header("Model", "Runs", "`pruning` and its answers", "A plain pass for each run", "Ratio")
    for name in ("distilbert/distilgpt2", SMOLLM):
        model, ids = language_model(name, TOPICS[0], 16)
        depth = model.config.num_hidden_layers
        runs = sum(depth - n + 1 for n in range(1, depth // 2 + 1))
        ours = cost(lambda: ls.answer(ls.measure(model, "pruning", batches={"input_ids": ids})), 0)
        with torch.no_grad():
            plain = cost(lambda: model(ids, labels=ids, use_cache=False))
        plain.seconds *= runs
        line(name, runs, ours, f"{plain.seconds:.3g} s", ratio(plain, ours))


def shortlist():
    header("Texts", "Best run", "Ties with it", "Neither", "Largest excess loss")
    for topic in TOPICS[:1]:
        model, ids = language_model(SMOLLM, topic, 16)
        every = ls.measure(model, "pruning", batches={"input_ids": ids}, shortlist=None)
        costs = every[every["statistic"] == "loss_change"].set_index(["blocks", "layer_a"])
        distances = every[every["statistic"] == "angular_distance"].sort_values("value")
        listed = distances.groupby("blocks").head(4).set_index(["blocks", "layer_a"]).index
        chosen = costs.loc[listed, "value"].groupby("blocks").idxmin()
        best = costs["value"].groupby("blocks").idxmin()
        gaps = [
            ls.difference(costs.loc[a], costs.loc[b]).iloc[0]
            for a, b in zip(chosen, best, strict=True)
        ]
        same, clear = int((chosen == best).sum()), sum(gap["low"] > 0 for gap in gaps)
        line(topic, same, len(gaps) - same - clear, clear, f"{max(g['value'] for g in gaps):.2f}")
