from layerscope.jobs import run
from layerscope.stages.measure import measure

run(
    measure,
    snakemake.log[0],
    snakemake.params.job,
    manifests=list(snakemake.input),
    table=snakemake.output[0],
    memory_mb=snakemake.resources.get("mem_mb"),
)
