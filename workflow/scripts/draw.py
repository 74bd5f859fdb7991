import sys

# Seaborn loads SciPy's statistics if it can. No figure uses them, and they take a third of the job.
sys.modules.update(dict.fromkeys(["scipy.stats", "scipy.cluster"]))

from layerscope.jobs import run
from layerscope.stages.draw import draw

run(
    draw,
    snakemake.log[0],
    snakemake.params.job,
    tables=list(snakemake.input),
    image=snakemake.output[0],
)
