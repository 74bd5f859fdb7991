"""What `layerscope run` shows while Snakemake works, and when it ends."""
