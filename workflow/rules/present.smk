rule figure:
    input:
        inputs_of(lambda w: plan.figure_job(w.run, w.figure, w.format)),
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
        figure=one_of(plan.study.known_figures),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
        caption=lambda w: plan[w.run].run.figures[w.figure][1].caption,
    script:
        "../scripts/job.py"


use rule figure as comparison_figure with:
    input:
        inputs_of(lambda w: plan.comparison_figure_job(w.pair, w.figure, w.format)),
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
        job=planned_job,
        caption=lambda w: COMPARISONS[w.figure].caption,


rule findings:
    input:
        inputs_of(lambda w: plan[w.run].findings_job()),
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
        job=planned_job,
    script:
        "../scripts/job.py"


rule html_report:
    input:
        inputs_of(lambda w: plan.report_job()),
    output:
        "results/report.html",
    log:
        "results/logs/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=planned_job,
    script:
        "../scripts/job.py"
