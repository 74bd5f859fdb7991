"""The metrics that a run gets when it names none."""


def default_metrics(traits: set[str]) -> list[str]:
    if "concepts" in traits:
        return ["order"]
    if "task" in traits:
        geometry = ["participation_ratio", "separability", "probe"]
        return [*geometry, "controls", "behaviour", "pca", "tsne"]
    names = ["cka", "svcca", "twonn", "spectrum", "dimension_scale", "pca"]
    if "image tokens" in traits and traits & {"builtin", "images"}:
        names.append("token_covariance")
    # Stability spans the whole series, so it is a default only where the series cannot grow.
    return [*names, "stability"] if "training" in traits else names
