rule prepare:
    """Later rules wait for this check, but take its output as `ancient`: their own keys say when
    the probe set has changed."""
    output:
        "results/{run}/run.json",
    log:
        "results/logs/{run}/prepare.log",
    conda:
        ENVIRONMENT
    threads: threads_for("measure")
    params:
        job=job(lambda run, w: run.prepare_job()),
    script:
        "../scripts/prepare.py"


rule spare_samples:
    input:
        ancient("results/{run}/run.json"),
    output:
        "results/{run}/cache/spare.json",
    log:
        "results/logs/{run}/spare_samples.log",
    conda:
        ENVIRONMENT
    params:
        job=job(lambda run, w: {"probe": run.probe_job()}),
    script:
        "../scripts/spare_samples.py"
