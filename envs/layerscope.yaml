# One environment serves every rule. Snakemake hands Layerscope's own code to it.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13
  - torchvision=0.28
  - timm=1.0.27
  - transformers=5.17
  - array-api-compat=1
  - filelock=4.2
  - h5py=3.16
  - jinja2=3.1
  - matplotlib-base=3.11
  - mlxtend=0.24
  - numpy=2.5
  - pandas=3.0
  - pillow=12.3
  - plotly=7.1
  - pydantic=2.14
  - pyyaml=6.0
  - safetensors=0.8
  - scikit-learn=1.9
  - scipy=1.18
  - seaborn-base=0.13
  - threadpoolctl=3
  - tqdm=4.70
