rule measure:
    input:
        for_run(lambda run, w: run.extracted),
    output:
        "results/{run}/metrics/{metric}.csv",
    log:
        "results/logs/{run}/measure_{metric}.log",
    wildcard_constraints:
        metric=metrics_that_read("activations"),
    conda:
        ENVIRONMENT
    threads: threads_for("measure")
    params:
        job=job(lambda run, w: run.metric_job(w.metric)),
    script:
        "../scripts/measure.py"


rule observe:
    """Metrics that need a pass of their own through the model."""
    input:
        ancient("results/{run}/run.json"),
        for_run(lambda run, w: run.trained() + run.spare(w.metric)),
    output:
        "results/{run}/metrics/{metric}.csv",
    log:
        "results/logs/{run}/observe_{metric}.log",
    wildcard_constraints:
        metric=metrics_that_read("model"),
    conda:
        ENVIRONMENT
    threads: threads_for("model")
    params:
        job=job(lambda run, w: run.metric_job(w.metric)),
    script:
        "../scripts/observe.py"


rule compare:
    input:
        first=lambda w: plan.pairs[w.pair][0].extracted,
        second=lambda w: plan.pairs[w.pair][1].extracted,
    output:
        "results/compare/{pair}/metrics/{metric}.csv",
    log:
        "results/logs/compare/{pair}_{metric}.log",
    wildcard_constraints:
        metric=metrics_that_read("activations"),
    conda:
        ENVIRONMENT
    params:
        job=lambda w: canonical(plan.compare_job(w.pair, w.metric)),
    script:
        "../scripts/compare.py"
