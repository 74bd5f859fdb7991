from layerscope.jobs import run
from layerscope.stages.draw import draw

run(
    draw,
    snakemake.log[0],
    snakemake.params.job,
    tables=list(snakemake.input),
    image=snakemake.output[0],
)
