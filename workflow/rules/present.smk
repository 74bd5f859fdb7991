rule figure:
    input:
        inputs_of(lambda w: plan.figure_job(plan[w.run].drawing(w.figure), w.format)),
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
        inputs_of(lambda w: plan.figure_job(plan.comparisons[w.group].drawings[w.figure], w.format)),
    output:
        report(
            "results/compare/{group}/figures/{figure}.{format}",
            caption="../captions/figure.rst",
            category="{group}",
            labels={"name": "{figure}", "format": "{format}"},
        ),
    log:
        "results/logs/compare/{group}_{figure}.{format}.log",
    wildcard_constraints:
        figure=one_of({name for each in plan.comparisons.values() for name in each.drawings}),
    params:
        job=planned_job,
        caption=lambda w: plan.comparisons[w.group].drawings[w.figure].figure.caption,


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


use rule findings as answers with:
    input:
        inputs_of(lambda w: plan[w.run].answers_job()),
    output:
        report(
            "results/{run}/answers.csv",
            caption="../captions/answers.rst",
            category="{run}",
            labels={"name": "answers", "format": "csv"},
        ),
    log:
        "results/logs/{run}/answers.log",


use rule findings as comparison_answers with:
    input:
        inputs_of(lambda w: plan.comparisons[w.group].answers_job()),
    output:
        "results/compare/{group}/answers.csv",
    log:
        "results/logs/compare/{group}_answers.log",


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
