rule figure:
    input:
        for_run(lambda run, w: run.figure_tables(w.figure)),
    output:
        report(
            "results/{run}/figures/{figure}.{format}",
            caption="../captions/figure.rst",
            category="{run}",
            labels={"name": "{figure}", "format": "{format}"},
        ),
    log:
        "results/logs/{run}/figure_{figure}.{format}.log",
    wildcard_constraints:
        figure=one_of(FIGURES),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan.figure_job(w.run, w.figure)),
        caption=lambda w: FIGURES[w.figure][1].caption,
    script:
        "../scripts/draw.py"


use rule figure as comparison_figure with:
    input:
        lambda w: f"results/compare/{w.pair}/metrics/{w.figure.removesuffix('_map')}.csv",
    output:
        report(
            "results/compare/{pair}/figures/{figure}.{format}",
            caption="../captions/figure.rst",
            category="{pair}",
            labels={"name": "{figure}", "format": "{format}"},
        ),
    log:
        "results/logs/compare/{pair}_{figure}.{format}.log",
    wildcard_constraints:
        figure=one_of(COMPARISONS),
    params:
        **job(lambda w: plan.comparison_figure_job(w.pair, w.figure)),
        caption=lambda w: COMPARISONS[w.figure].caption,


rule findings:
    input:
        for_run(lambda run, w: run.tables),
    output:
        report(
            "results/{run}/findings.csv",
            caption="../captions/findings.rst",
            category="{run}",
            labels={"name": "findings", "format": "csv"},
        ),
    log:
        "results/logs/{run}/findings.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan[w.run].judge_job()),
    script:
        "../scripts/judge.py"


rule html_report:
    input:
        plan.report_inputs(),
    output:
        "results/report.html",
    log:
        "results/logs/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        **job(lambda w: plan.report_job()),
    script:
        "../scripts/report.py"
