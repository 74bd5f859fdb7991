from layerscope.jobs import run
from layerscope.stages.observe import observe

run(observe, snakemake.log[0], snakemake.params.job, table=snakemake.output[0])
