"""Every metric and the figures drawn from it. Adding a metric takes one entry here."""

from layerscope.config import settings as s
from layerscope.config.entries import (
    Figure,
    Metric,
    by_checkpoint,
    by_layer,
    close_up,
    profile,
    similarity,
)

_ALL = (
    Metric(
        "training",
        (
            Figure(
                "training_curves",
                "curves.training",
                "Loss and accuracy through training.",
                series=True,
            ),
        ),
        needs=("training",),
        reads="training",
    ),
    Metric("cka", similarity("cka", "CKA")),
    Metric("svcca", similarity("svcca", "SVCCA"), s.Subspace),
    Metric("twonn", profile("twonn", twonn="TwoNN dimension"), s.TwoNN),
    Metric(
        "token_covariance",
        (
            Figure(
                "token_covariance_grid",
                "heatmaps.token_grid",
                "Token covariance of four layers at up to four checkpoints. Each panel has its own "
                "scale.",
            ),
            *profile("coupling", coupling="Coupling", coupling_residual="Residual coupling"),
        ),
        s.TokenCovariance,
        ("image tokens",),
    ),
    Metric(
        "spectrum",
        (
            Figure(
                "spectra",
                "curves.spectra",
                "Each direction's share of the variance, at the last checkpoint.",
            ),
            *profile("effective_rank", effective_rank="Effective rank"),
        ),
    ),
    Metric(
        "dimension_scale",
        (
            Figure(
                "dimension_scale",
                "curves.scale",
                "TwoNN on ever smaller subsets. Trust a dimension where its curve is flat.",
            ),
        ),
        s.DimensionScale,
        ("samples",),
    ),
    Metric(
        "stability",
        (
            Figure(
                "stability_heatmap",
                "heatmaps.checkpoint_pairs",
                "CKA of a layer with itself at every other checkpoint.",
                series=True,
            ),
            close_up(by_layer("movement", first_to_last="CKA, first with last")),
            close_up(
                by_checkpoint(
                    "stability_by_epoch", stability_to_last="CKA with the last checkpoint"
                )
            ),
            by_layer("settling", settles_at="Checkpoint at which it settles"),
        ),
        needs=("series",),
    ),
    Metric("rbf_cka", similarity("rbf_cka", "RBF CKA"), s.RbfCka),
    Metric("pwcca", similarity("pwcca", "PWCCA"), s.Subspace),
    Metric("procrustes", similarity("procrustes", "Procrustes angle")),
    Metric("rsa", similarity("rsa", "RSA"), s.Kernel),
    Metric("mutual_knn", similarity("mutual_knn", "Mutual k-NN"), s.Neighbours),
    Metric("mle", profile("mle", mle="Maximum-likelihood dimension"), s.Neighbours),
    Metric("gride", profile("gride", gride="Gride dimension"), s.Gride),
    Metric(
        "pca",
        (
            Figure(
                "pca",
                "scatter.by_label",
                "The samples on each layer's first two principal components, in units of the first "
                "one's spread, with their shares of the variance.",
                {"axis": "PC"},
            ),
        ),
        s.Projection,
    ),
    Metric(
        "tsne",
        (
            Figure(
                "tsne",
                "scatter.by_label",
                "A t-SNE of the samples. Distances between its clusters mean little.",
                {"axis": "t-SNE"},
            ),
        ),
        s.Tsne,
    ),
    Metric(
        "participation_ratio",
        (
            Figure(
                "effective_dimension",
                "in_context.forms",
                "Participation ratio by layer: as the post writes it, without outsized tokens, and "
                "also centred.",
                {"statistic": "participation_ratio", "label": "Participation ratio"},
                uses=("controls",),
            ),
        ),
    ),
    Metric(
        "separability",
        (
            Figure(
                "separability",
                "in_context.forms",
                "S*, one label against the rest, in the top two singular directions.",
                {"statistic": "separability", "label": "Separability S*"},
                uses=("controls",),
            ),
            Figure(
                "separability_pairwise",
                "in_context.controlled",
                "How well a line in the top two principal components parts two labels.",
                {"statistic": "pairwise_with_intercept", "label": "Pairwise separability"},
                uses=("controls",),
            ),
        ),
        s.Permuted,
        checks=("labels",),
    ),
    Metric(
        "probe",
        (
            Figure(
                "probe",
                "in_context.controlled",
                "Cross-validated accuracy of a linear probe, by layer.",
                {"statistic": "probe", "label": "Probe accuracy"},
                uses=("controls",),
            ),
        ),
        s.Probe,
        checks=("labels",),
    ),
    Metric("controls", (), s.Probe, ("task",)),
    Metric(
        "behaviour",
        (
            Figure(
                "accuracy_by_shots",
                "in_context.shots",
                "The model's accuracy on held-out queries, against the examples in its prompt.",
            ),
        ),
        s.Behaviour,
        ("task",),
        "model",
    ),
    Metric(
        "order",
        (
            Figure(
                "concept_map",
                "scatter.concept_map",
                "The concepts on the first two principal components, joined in their order.",
            ),
            by_layer("concept_order", order="Order score", p_value="Permutation p-value"),
        ),
        needs=("concepts",),
    ),
    Metric(
        "semantic",
        (
            by_layer(
                "semantic_by_layer",
                probe="Probe accuracy",
                purity="Neighbour purity",
                label_alignment="Label alignment",
                fisher_ratio="Fisher ratio",
                centroid_distance="Centroid distance",
                nc1="Neural collapse NC1",
                class_dimension="Dimension within classes",
            ),
            by_checkpoint("semantic_by_epoch", probe="Probe accuracy", fisher_ratio="Fisher ratio"),
        ),
        s.Semantic,
        checks=("labels",),
    ),
    Metric(
        "token_dynamics",
        (
            by_layer(
                "token_dynamics_by_layer",
                token_cosine="Cosine between tokens",
                layer_drift="Drift from the layer before",
                checkpoint_drift="Drift from the last measured",
                neighbourhood="Neighbours kept",
                local_dimension="Local dimension",
                outsized_share="Share of outsized tokens",
            ),
            by_checkpoint(
                "token_dynamics_by_epoch",
                token_cosine="Cosine between tokens",
                checkpoint_drift="Drift between checkpoints",
            ),
            Figure(
                "coupling_by_distance",
                "curves.by_distance",
                "Correlation between two tokens against their distance, on the patch grid or in "
                "the text.",
            ),
            Figure(
                "token_trajectories",
                "scatter.trajectories",
                "The tokens of one sample through depth, in one projection for all layers.",
            ),
        ),
        s.Observed,
        ("model", "samples"),
        "model",
    ),
    Metric(
        "attention",
        (
            by_layer(
                "attention_by_layer",
                entropy="Entropy (0 to 1)",
                sparsity="Sparsity",
                distance="Mean distance",
                first_token="Mass on the first token",
                sink="Mass on the top token",
                head_likeness="Likeness of heads",
            ),
            by_checkpoint(
                "attention_by_epoch", entropy="Entropy (0 to 1)", distance="Mean distance"
            ),
            Figure(
                "attention_heads",
                "heatmaps.heads",
                "Each head's entropy, distance and sink at the last checkpoint.",
            ),
            Figure(
                "attention_rollout",
                "heatmaps.rollout",
                "Where the output draws from, through all blocks (attention rollout).",
            ),
        ),
        s.Attention,
        ("model", "samples"),
        "model",
        ("attention",),
    ),
    Metric(
        "redundancy",
        (
            by_layer(
                "redundancy_by_layer",
                loss_change="Rise in loss when skipped",
                accuracy_change="Change in accuracy when skipped",
            ),
            Figure(
                "redundancy_by_similarity",
                "scatter.redundancy",
                "The cost of skipping a block, against the CKA of its output with its input.",
            ),
        ),
        s.Redundancy,
        ("model", "samples"),
        "model",
        ("loss",),
    ),
    Metric(
        "optimization",
        (
            by_layer("gradient_by_layer", gradient_norm="Gradient norm"),
            Figure(
                "curvature",
                "landscape.curvature",
                "Curvature of the loss and agreement of its gradients, at each checkpoint "
                "measured.",
            ),
            Figure("hessian_density", "landscape.density", "The Hessian's spectral density."),
            Figure(
                "loss_landscape",
                "landscape.surface",
                "The loss along straight paths between checkpoints, and on a random plane through "
                "the last.",
            ),
        ),
        s.Optimization,
        ("model", "samples"),
        "model",
        ("loss",),
    ),
)

METRICS = {metric.name: metric for metric in _ALL}
FIGURES = {figure.name: (metric, figure) for metric in _ALL for figure in metric.figures}
COMPARISONS = {
    f"{name}_map": Figure(
        f"{name}_map",
        "heatmaps.layer_pairs",
        f"{label} between the layers of two models, each at its last checkpoint.",
        {"statistic": name, "label": label},
    )
    for name, label in (("cka", "CKA"), ("svcca", "SVCCA"))
}
