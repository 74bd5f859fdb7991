"""From a config to jobs. Runs in Snakemake's launcher, so it imports no numerical package."""
