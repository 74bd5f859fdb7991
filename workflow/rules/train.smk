rule decode:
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
        job=job(lambda run, w: run.decode_job()),
    script:
        "../scripts/decode.py"


rule train:
    input:
        ancient("results/{run}/run.json"),
        ancient("results/{run}/cache/decoded/training.npy"),
        ancient("results/{run}/cache/decoded/validation.npy"),
        training=ancient("results/{run}/cache/decoded/training.json"),
        validation=ancient("results/{run}/cache/decoded/validation.json"),
    output:
        "results/{run}/checkpoints/{key}/seed_{seed}.json",
    log:
        "results/logs/{run}/train_{key}_seed_{seed}.log",
    conda:
        ENVIRONMENT
    priority: 1
    threads: threads_for("train")
    params:
        job=job(lambda run, w: run.train_job(int(w.seed))),
    script:
        "../scripts/train.py"


rule scores:
    input:
        for_run(lambda run, w: run.trained()),
    output:
        "results/{run}/metrics/training.csv",
    log:
        "results/logs/{run}/scores.log",
    conda:
        ENVIRONMENT
    params:
        job=job(lambda run, w: {"code": stage("scores")}),
    script:
        "../scripts/scores.py"
