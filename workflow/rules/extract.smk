rule extract:
    input:
        inputs_of(lambda w: plan[w.run].extract_job(int(w.seed), int(w.part))),
    output:
        "results/{run}/activations/seed_{seed}/part_{part}.json",
    log:
        "results/logs/{run}/extract_seed_{seed}_part_{part}.log",
    wildcard_constraints:
        run=one_of(name for name, each in plan.runs.items() if each.run.model),
    conda:
        ENVIRONMENT
    threads: threads_for("model")
    resources:
        gpu=gpus_for("model"),
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


rule ingest:
    input:
        inputs_of(lambda w: plan[w.run].extract_job(int(w.seed), int(w.part))),
    output:
        "results/{run}/activations/seed_{seed}/part_{part}.json",
    log:
        "results/logs/{run}/ingest_seed_{seed}_part_{part}.log",
    wildcard_constraints:
        run=one_of(name for name, each in plan.runs.items() if each.run.activations),
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
