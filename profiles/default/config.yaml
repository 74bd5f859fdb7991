# Snakemake loads this beside any other profile and lets it win, so it sets no cores or resources.
# Jobs carry a fingerprint of their code as a parameter, which replaces the `code` trigger.
rerun-triggers: [mtime, params, input]
rerun-incomplete: true
# A run that fails, such as one whose model is out of reach, does not stop the others.
keep-going: true
# The default solver starts a process for each scheduling decision, and gains nothing here.
scheduler: greedy
