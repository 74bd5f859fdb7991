from layerscope.jobs import run
from layerscope.stages.compare import compare

run(
    compare,
    snakemake.log[0],
    snakemake.params.job,
    first=list(snakemake.input.first),
    second=list(snakemake.input.second),
    table=snakemake.output[0],
    memory_mb=snakemake.resources.get("mem_mb"),
)
