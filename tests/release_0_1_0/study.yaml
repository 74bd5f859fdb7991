runs:
  scratch:
    model:
      timm: vit_tiny_patch16_224
      args:
        img_size: 8
        patch_size: 4
        embed_dim: 8
        depth: 2
        num_heads: 2
    data:
      images: photos
    train:
      epochs: 1
      seeds:
      - 0
      - 3
      lr: 0.002
      weight_decay: 0.05
      flip: false
    metrics: &id001
    - cka
    pooling: &id002
    - mean
    layers: &id003
    - 1
    - 2
    token_moments: false
  digits:
    model:
      timm: vit_tiny_patch16_224
      args:
        img_size: 8
        patch_size: 4
        embed_dim: 8
        depth: 2
        num_heads: 2
        in_chans: 1
      mean:
      - 0.1
    data:
      builtin: mnist
      classes:
      - 2
      - 7
    train:
      epochs: 1
    samples: 20
    metrics: *id001
    pooling: *id002
    layers: *id003
    token_moments: false
  tuned:
    model:
      timm: local-dir:start
      pretrained: true
    data:
      images: photos
    train:
      epochs: 1
    metrics: *id001
    pooling: *id002
    layers: *id003
    token_moments: false
