# Snakemake loads this beside any other profile and lets it win, so it sets no cores or resources.
# A job's key covers its code and its list of inputs, which replaces those two triggers.
rerun-triggers: [mtime, params]
rerun-incomplete: true
# A run that fails, such as one whose model is out of reach, does not stop the others.
keep-going: true
# The default solver starts a process for each scheduling decision, and gains nothing here.
scheduler: greedy
