from layerscope.jobs import run
from layerscope.stages.train import train

run(
    train,
    snakemake.log[0],
    snakemake.params.job,
    training=f"results/{snakemake.wildcards.run}/cache/decoded/training.json",
    validation=f"results/{snakemake.wildcards.run}/cache/decoded/validation.json",
    manifest=snakemake.output[0],
)
