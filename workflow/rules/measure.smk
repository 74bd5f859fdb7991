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
    resources:
        gpu=gpus_for("measure"),
    params:
        **job(lambda w: plan[w.run].metric_job(w.metric)),
    script:
        "../scripts/measure.py"


# Metrics that need a pass of their own through the model.
rule observe:
    input:
        "results/{run}/run.json",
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
    resources:
        gpu=gpus_for("model"),
    params:
        **job(lambda w: plan[w.run].metric_job(w.metric)),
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
    threads: lambda w: MACHINE.threads_for(plan.pairs[w.pair][0], "measure")
    params:
        **job(lambda w: plan.compare_job(w.pair, w.metric)),
    script:
        "../scripts/compare.py"
