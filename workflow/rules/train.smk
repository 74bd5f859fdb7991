rule decode:
    input:
        inputs_of(lambda w: plan[w.run].decode_job()),
    output:
        "results/{run}/cache/decoded/training.json",
    log:
        "results/logs/{run}/decode.log",
    conda:
        ENVIRONMENT
    threads: threads_for("decode")
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


rule train:
    input:
        inputs_of(lambda w: plan[w.run].train_job(int(w.seed))),
    output:
        "results/{run}/checkpoints/{key}/seed_{seed}.json",
    log:
        "results/logs/{run}/train_{key}_seed_{seed}.log",
    priority: 1
    conda:
        ENVIRONMENT
    threads: threads_for("train")
    resources:
        gpu=gpus_for("train"),
        nodes=1,  # the processes of one seed talk over the loopback interface
    params:
        job=planned_job,
    script:
        "../scripts/job.py"


rule scores:
    input:
        inputs_of(lambda w: plan[w.run].metric_job("training")),
    output:
        "results/{run}/metrics/training.csv",
    log:
        "results/logs/{run}/scores.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
