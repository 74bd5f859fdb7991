# A Layerscope study. Run it with: layerscope run <this file>
# Paths are relative to the folder that you run it in. Results go to results/<run>/.
runs:
  # A pretrained model on MNIST. This runs without any change.
  first:
    model: {timm: vit_tiny_patch16_224.augreg_in21k_ft_in1k}
    data: {builtin: mnist}    # your own: {images: photos/}
    samples: 250              # how many images to measure
    # metrics: [cka, svcca, twonn, spectrum, semantic, attention, "my_module:my_function"]

  # Fine-tune it, and see which layers move.
  # tuned:
  #   model: {timm: vit_tiny_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
  #   data: {images: photos/}
  #   train: {epochs: 5, lr: 1e-4}

  # Checkpoints from your own training loop.
  # mine:
  #   model: {timm: vit_tiny_patch16_224, checkpoints: "ckpts/*.pt"}
  #   data: {images: photos/}

  # A language model on a table with the columns `text` and, optionally, `label`.
  # reviews:
  #   model: {hf: openai-community/gpt2}
  #   data: {texts: reviews.csv}

  # Activations from any framework: a file per checkpoint, an N x D array per layer.
  # arrays:
  #   activations: "acts/*.npz"

# Runs with the same data, `samples` and `probe_seed` can be compared layer by layer.
# compare: [tuned, mine]

# figures: {formats: [png, pdf], font_size: 8}
