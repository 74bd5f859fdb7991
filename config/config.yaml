# The default study. docs/config.md explains every key.
runs:
  # TGO-II in small: a ViT of 12 blocks, trained on 4,000 digits.
  vit:
    model:
      timm: vit_small_patch16_224
      args: {img_size: 28, patch_size: 7, in_chans: 1, embed_dim: 64, num_heads: 4, mlp_ratio: 2}
    data: {builtin: mnist}
    train: {epochs: 20, seeds: [0]}
    samples: 1000
    pooling: [cls, mean]
    metrics:
      [cka, svcca, twonn, token_covariance, spectrum, dimension_scale, stability, pca,
       semantic, token_dynamics, attention, redundancy]
    svcca: {max_components: 50}
    semantic: &some {checkpoints: [0, 1, 2, 5, 10, 20]}
    token_dynamics: *some
    attention: *some

  # In-context geometry: a classification prompt, and two concept maps.
  icl:
    model: {hf: HuggingFaceTB/SmolLM2-135M}
    data: {task: modular}
  weekdays:
    model: {hf: HuggingFaceTB/SmolLM2-135M}
    data: {concepts: weekdays}
  sizes:
    model: {hf: HuggingFaceTB/SmolLM2-135M}
    data: {concepts: sizes}
