rule prepare:
    input:
        inputs_of(lambda w: plan[w.run].prepare_job()),
    output:
        "results/{run}/run.json",
    log:
        "results/logs/{run}/prepare.log",
    conda:
        ENVIRONMENT
    threads: threads_for("measure")
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


rule spare_samples:
    input:
        inputs_of(lambda w: plan[w.run].spare_job()),
    output:
        "results/{run}/cache/spare.json",
    log:
        "results/logs/{run}/spare_samples.log",
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
