rule extract:
    input:
        "results/{run}/run.json",
        for_run(lambda run, w: run.trained(int(w.seed))),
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
        **job(lambda w: plan[w.run].extract_job(int(w.seed), int(w.part))),
    script:
        "../scripts/extract.py"


rule ingest:
    input:
        "results/{run}/cache/recheck",
    output:
        "results/{run}/activations/seed_{seed}/part_{part}.json",
    log:
        "results/logs/{run}/ingest_seed_{seed}_part_{part}.log",
    wildcard_constraints:
        run=one_of(name for name, each in plan.runs.items() if each.run.activations),
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan[w.run].extract_job(int(w.seed), int(w.part))),
    script:
        "../scripts/ingest.py"
