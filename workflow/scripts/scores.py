from layerscope.jobs import run
from layerscope.stages.scores import scores

run(
    scores,
    snakemake.log[0],
    snakemake.params.job,
    manifests=list(snakemake.input.manifests),
    table=snakemake.output[0],
)
