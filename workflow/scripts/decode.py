from layerscope.jobs import run
from layerscope.stages.decode import decode

run(
    decode,
    snakemake.log[0],
    snakemake.params.job,
    training=snakemake.output.training,
    validation=snakemake.output.validation,
)
