# The paper's claims on three seeds and all of Fashion-MNIST. docs/findings.md has the verdicts.
runs:
  fashion:
    model:
      timm: vit_small_patch16_224
      args: {img_size: 28, patch_size: 7, in_chans: 1, embed_dim: 32, num_heads: 2, mlp_ratio: 2}
    data: {builtin: fashion_mnist}
    train: {epochs: 6, seeds: [0, 1, 2], batch_size: 256}
    metrics: [cka, svcca, twonn, token_covariance, spectrum, stability, semantic, attention, redundancy]
    attention: {checkpoints: last}
compare: [fashion]
