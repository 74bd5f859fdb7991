rule check_pairing:
    input:
        inputs_of(lambda w: plan.comparisons[w.group].check_job()),
    output:
        "results/compare/{group}/pairing.json",
    log:
        "results/logs/compare/{group}_pairing.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


rule compare:
    input:
        inputs_of(lambda w: plan.comparisons[w.group].table_job(w.metric)),
    output:
        "results/compare/{group}/metrics/{metric}.csv",
    log:
        "results/logs/compare/{group}_{metric}.log",
    wildcard_constraints:
        metric=one_of(
            {"best_match"}
            | {name for name, metric in METRICS.items() if metric.kind == "pairs"}
            | {name for each in plan.comparisons.values() for name in each.metrics}
        ),
    conda:
        ENVIRONMENT
    threads: lambda w: MACHINE.threads_for(plan.comparisons[w.group].runs[0], "measure")
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
