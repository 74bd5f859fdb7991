from layerscope.pipeline.jobs import run

run(snakemake.params.job, snakemake.log[0], snakemake.resources.get("mem_mb"))
