# snakemake --profile profiles/slurm        (needs: pip install ".[slurm]")
# Copy this folder to add your site's slurm_account and slurm_partition to default-resources.
# Figures, findings and the report are small, and stay on the machine that you launch from.
executor: slurm
jobs: 50
local-cores: 2
latency-wait: 60
# A job that fails or is cancelled is sent again with more memory. Training resumes.
retries: 2
# The most GPUs in use at once. On a cluster that has none, pass `--resources gpu=0`.
resources:
  gpu: 16

default-resources:
  mem_mb: 8000 * attempt
  runtime: 120  # minutes

set-threads:
  prepare: 8
  decode: 16
  train: 8
  extract: 8
  observe: 8
  measure: 4

set-resources:
  prepare: {mem_mb: 32000 * attempt}
  decode: {runtime: 240}
  train: {mem_mb: 32000 * attempt, runtime: 1440}
  extract: {mem_mb: 32000 * attempt, runtime: 480}
  observe: {mem_mb: 32000 * attempt, runtime: 480}
