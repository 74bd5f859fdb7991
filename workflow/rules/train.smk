rule decode:
    input:
        "results/{run}/cache/recheck",
    output:
        training="results/{run}/cache/decoded/training.json",
        validation="results/{run}/cache/decoded/validation.json",
        training_pixels="results/{run}/cache/decoded/training.npy",
        validation_pixels="results/{run}/cache/decoded/validation.npy",
    log:
        "results/logs/{run}/decode.log",
    conda:
        ENVIRONMENT
    threads: threads_for("decode")
    params:
        **job(lambda w: plan[w.run].decode_job()),
    script:
        "../scripts/decode.py"


rule train:
    input:
        for_run(lambda run, w: run.training_inputs(int(w.seed))),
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
    params:
        **job(lambda w: plan[w.run].train_job(int(w.seed))),
    script:
        "../scripts/train.py"


rule scores:
    input:
        "results/{run}/cache/recheck",
        manifests=for_run(lambda run, w: run.trained()),
    output:
        "results/{run}/metrics/training.csv",
    log:
        "results/logs/{run}/scores.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan[w.run].scores_job()),
    script:
        "../scripts/scores.py"
