from layerscope.jobs import run
from layerscope.stages.judge import judge

run(
    judge,
    snakemake.log[0],
    snakemake.params.job,
    tables=list(snakemake.input),
    findings=snakemake.output[0],
)
