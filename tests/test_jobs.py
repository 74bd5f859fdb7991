"""What runs inside a job sees an ordinary process."""

from pathlib import Path

import pytest
import transformers
from support import DISTILBERT, snakemake, text_table, write_config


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
