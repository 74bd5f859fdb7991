"""What runs inside a job sees an ordinary process."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import transformers
from hooks import close, hooked
from safetensors.torch import save_file
from support import (
    DISTILBERT,
    TEXTS,
    run_stages,
    snakemake,
    stored,
    text_table,
    values,
    write_config,
)

import layerscope as ls
from layerscope.settings.resources import room_for_layers


@pytest.mark.hub
def test_a_model_whose_file_has_unused_weights(here):
    config = transformers.BertConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
    )
    model = transformers.BertForPreTraining(config)
    model.save_pretrained("bert")
    config.architectures = ["BertForMaskedLM"]  # as on the hub
    config.save_pretrained("bert")
    transformers.AutoTokenizer.from_pretrained(DISTILBERT).save_pretrained("bert")
    write_config(here, {"bert": {"model": {"hf": "bert"}, "data": {"texts": text_table("a.csv")}}})
    snakemake(here, "results/bert/run.json")
    assert "block_02" in Path("results/bert/run.json").read_text()


@pytest.mark.hub
@pytest.mark.parametrize("compiled", ["", "distilbert."], ids=["whole", "in part"])
def test_trainer_folders_of_a_compiled_model(here, compiled):
    config = transformers.DistilBertConfig(dim=8, n_layers=2, n_heads=2, hidden_dim=8)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    for part in (model, tokenizer):
        part.save_pretrained("out/checkpoint-5")
    state = {
        key.replace(compiled, f"{compiled}_orig_mod.", 1): value
        for key, value in model.state_dict().items()
    }
    save_file(state, "out/checkpoint-5/model.safetensors", {"format": "pt"})
    spec = {"hf": "out/checkpoint-5", "checkpoints": "out/checkpoint-*"}
    plan = run_stages({"model": spec, "data": {"texts": text_table("a.csv")}}, measure=False)
    file = stored(plan, "step_000005")
    ids = tokenizer(
        TEXTS[int(file["sample_id"][0].split(":")[0]) - 1], return_tensors="pt"
    ).input_ids
    close(
        file["cls"]["block_02"][0], hooked(model, model.distilbert.transformer.layer, ids)[1][0, 0]
    )


@pytest.mark.parametrize("metric", ["probe", "semantic"])
def test_a_thousand_classes_stay_within_a_small_jobs_memory(here, metric):
    rng, labels = np.random.default_rng(0), np.arange(50_000) % 1000
    x = rng.standard_normal((1000, 32))[labels] + 0.1 * rng.standard_normal((50_000, 32))
    np.savez("a.npz", x=x.astype(np.float32), label=labels)
    tracemalloc.start()
    try:
        plan = run_stages({"activations": "a.npz", "metrics": [metric]})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < room_for_layers(1500)
    assert values(ls.load(plan.folder)[metric], "probe") > 0.95
