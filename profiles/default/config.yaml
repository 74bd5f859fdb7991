# Snakemake loads this beside any other profile and lets it win, so it sets no cores or resources.
# Receipts decide what reruns. This is the one trigger of Snakemake's that cannot be turned off.
rerun-triggers: [mtime]
rerun-incomplete: true
# A run that fails, such as one whose model is out of reach, does not stop the others.
keep-going: true
# The default solver starts a process for each scheduling decision, and gains nothing here.
scheduler: greedy
