import sys

# Seaborn loads SciPy's statistics if it can. No figure uses them, and they take a third of the job.
sys.modules.update(dict.fromkeys(["scipy.stats", "scipy.cluster"]))

from layerscope.jobs import run

run(snakemake.params.job, snakemake.log[0])
