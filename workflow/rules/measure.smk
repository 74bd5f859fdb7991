rule measure:
    input:
        inputs_of(lambda w: plan[w.run].metric_job(w.metric)),
    output:
        "results/{run}/metrics/{metric}.csv",
    log:
        "results/logs/{run}/measure_{metric}.log",
    wildcard_constraints:
        metric=metrics_of_kind("layers", "pairs", "series", "tokens"),
    conda:
        ENVIRONMENT
    threads: threads_for("measure")
    resources:
        gpu=gpus_for("measure"),
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


# Metrics that need a pass of their own through the model.
rule observe:
    input:
        inputs_of(lambda w: plan[w.run].metric_job(w.metric)),
    output:
        "results/{run}/metrics/{metric}.csv",
    log:
        "results/logs/{run}/observe_{metric}.log",
    wildcard_constraints:
        metric=metrics_of_kind("model"),
    conda:
        ENVIRONMENT
    threads: threads_for("model")
    resources:
        gpu=gpus_for("model"),
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
