from layerscope.jobs import run
from layerscope.stages.probe import write_spare

run(write_spare, snakemake.log[0], snakemake.params.job, path=snakemake.output[0])
