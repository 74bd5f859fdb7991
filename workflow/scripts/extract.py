from layerscope.jobs import run
from layerscope.stages.extract import extract

run(
    extract,
    snakemake.log[0],
    snakemake.params.job,
    probe=f"results/{snakemake.wildcards.run}/cache/probe.json",
    manifest=snakemake.output[0],
)
