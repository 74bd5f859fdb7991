from layerscope.pipeline.warm_start import run

granted = snakemake.resources
run(snakemake.params.job, snakemake.log[0], granted.get("mem_mb"), granted.get("gpu", 0))
