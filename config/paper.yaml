# TGO-II as published: ViT-S/16 from scratch on ImageNet-100. Use a GPU, and see docs/scale.md.
runs:
  paper:
    model:
      timm: vit_small_patch16_224
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      crop: 0.875  # resize to 256, keep 224
    data:
      images: imagenet100/  # your folder, with train/ and val/
      # classes: classes.txt  # to take 100 classes out of all of ImageNet, one per line
    train:
      epochs: 100
      batch_size: 32
      lr: 1e-3
      min_lr: 1e-6
      weight_decay: 0.05
      label_smoothing: 0.1
      clip_norm: 1
      drop_path: 0.1
      min_crop: 0.8
      flip: true
    samples: 1000
    pooling: [cls, mean]
    metrics: [cka, svcca, twonn, token_covariance, spectrum]
    twonn: {standardize: true}  # as the authors' code does
