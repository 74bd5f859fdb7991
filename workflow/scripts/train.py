from layerscope.jobs import run
from layerscope.planning.launch import training_code
from layerscope.stages.train import train

run(
    train,
    snakemake.log[0],
    snakemake.params.job,
    code=training_code(),
    training=snakemake.input.training,
    validation=snakemake.input.validation,
    manifest=snakemake.output[0],
)
