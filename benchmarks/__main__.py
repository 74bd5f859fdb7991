import sys
from importlib import import_module

SECTIONS = {
    "paper": "metrics.paper",
    "shapes": "metrics.shapes",
    "long": "metrics.long",
    "neighbours": "metrics.neighbours",
    "catalog": "metrics.catalog",
    "own-metric": "metrics.own_metric",
    "intervals": "intervals.intervals",
    "extraction": "models.extraction",
    "language": "models.language",
    "capture": "models.capture",
    "products": "models.products",
    "inspection": "models.inspection",
    "tokens": "models.tokens",
    "scoring": "models.scoring",
    "model-metrics": "models.model_metrics",
    "answers": "answers.answers",
    "pruning": "answers.pruning",
    "shortlist": "answers.shortlist",
    "training": "workflow.training",
    "start-up": "workflow.start_up",
    "optimization": "workflow.optimization",
    "interfaces": "workflow.interfaces",
    "long-study": "workflow.long_study",
    "routes": "workflow.routes",
    "sweep": "workflow.sweep",
    "coverage": "coverage.coverage",
    "verdicts": "verdicts.verdicts",
    "gpu-training": "gpu.training",
    "gpu-extraction": "gpu.extraction",
    "gpu-metrics": "gpu.metrics",
}

if unknown := set(sys.argv[1:]) - SECTIONS.keys():
    sys.exit(f"No section {unknown.pop()!r}. Choose from: {', '.join(SECTIONS)}.")
for name in sys.argv[1:] or SECTIONS:
    print(f"\n## {name}\n", flush=True)
    module, function = SECTIONS[name].split(".")
    getattr(import_module(f"benchmarks.{module}"), function)()
