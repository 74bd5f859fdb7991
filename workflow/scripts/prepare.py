from layerscope.jobs import run
from layerscope.stages.prepare import prepare

run(prepare, snakemake.log[0], snakemake.params.job, description=snakemake.output[0])
