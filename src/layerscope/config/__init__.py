"""What a user can ask for. Runs in Snakemake's launcher, so it imports no numerical package."""
