from layerscope.jobs import run
from layerscope.stages.report import report

run(report, snakemake.log[0], snakemake.params.job, page=snakemake.output[0])
