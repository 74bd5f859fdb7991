from layerscope.jobs import run
from layerscope.stages.ingest import ingest

run(ingest, snakemake.log[0], snakemake.params.job, manifest=snakemake.output[0])
