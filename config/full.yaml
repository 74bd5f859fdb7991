# The default study with every metric. It reuses the default study's checkpoints and tables.
runs:
  vit:
    model:
      timm: vit_small_patch16_224
      args: {img_size: 28, patch_size: 7, in_chans: 1, embed_dim: 64, num_heads: 4, mlp_ratio: 2}
    data: {builtin: mnist}
    train: {epochs: 20, seeds: [0]}
    pooling: [cls, mean]
    metrics: all
    semantic: &some {checkpoints: [0, 1, 2, 5, 10, 20]}
    token_dynamics: *some
    attention: *some
    optimization: *some
    rbf_cka: *some
    pwcca: *some
    procrustes: *some
    rsa: *some
    separability: {checkpoints: last}

  icl:
    model: &smollm {hf: HuggingFaceTB/SmolLM2-135M}
    data: {task: modular}
  weekdays: {model: *smollm, data: {concepts: weekdays}}
  months: {model: *smollm, data: {concepts: months}}
  sizes: {model: *smollm, data: {concepts: sizes}}
