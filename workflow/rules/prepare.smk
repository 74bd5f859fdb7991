rule prepare:
    input:
        "results/{run}/cache/recheck",
    output:
        "results/{run}/run.json",
    log:
        "results/logs/{run}/prepare.log",
    conda:
        ENVIRONMENT
    threads: threads_for("measure")
    params:
        **job(lambda w: plan[w.run].prepare_job()),
    script:
        "../scripts/prepare.py"


rule spare_samples:
    input:
        "results/{run}/run.json",
    output:
        "results/{run}/cache/spare.json",
    log:
        "results/logs/{run}/spare_samples.log",
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan[w.run].probe_job()),
    script:
        "../scripts/spare_samples.py"
