"""What the jobs of a study will import, so that it can be imported once for all of them."""

from collections.abc import Collection

from layerscope.pipeline.config.schema import Run

MODEL_STAGES = "prepare", "decode", "spare", "train", "extract", "measure_model"
OF_HUGGING_FACE = (
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.image_processing_auto",
    "layerscope.models.hf_models",
)
ON_FIRST_USE = {
    "measure": ["scipy.special"],
    "draw": ["matplotlib.backends.backend_agg"],
}
"""What a stage imports only once it is running."""


def needed_by(stages: Collection[str], runs: Collection[Run]) -> list[str]:
    """Modules, roughly in the order in which the jobs of these stages need them."""
    models = [run.model for run in runs if run.model]
    heavy = [stage for stage in MODEL_STAGES if stage in stages]
    modules: list[str] = []
    if heavy and any(model.hf for model in models):
        modules += OF_HUGGING_FACE
    if heavy and any(model.timm for model in models):
        modules.append("layerscope.models.timm_models")
    for stage in (*heavy, *sorted(set(stages) - set(MODEL_STAGES), key="measure".__ne__)):
        modules += [f"layerscope.pipeline.stages.{stage}", *ON_FIRST_USE.get(stage, ())]
    return modules
