# The post's own set-up. Llama 3 is gated: accept its terms on huggingface.co and run
# `hf auth login`. Its weights take 16 GB in bfloat16.
runs:
  llama3:
    model: {hf: meta-llama/Meta-Llama-3-8B, dtype: bfloat16}
    data: {task: modular}
    pca: {layers: [1, 14, 32]}
    tsne: {layers: [1, 14, 32]}
