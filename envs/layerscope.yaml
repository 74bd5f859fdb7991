# One environment serves every rule. The launcher supplies Layerscope's own code.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13
  - torchvision=0.28
  - timm=1.0.27
  - transformers=5.17
  - mlxtend
  - filelock
  - h5py
  - jinja2
  - matplotlib-base
  - numpy
  - pandas
  - pillow
  - plotly
  - pydantic
  - pyyaml
  - safetensors
  - scikit-learn
  - scipy
  - seaborn-base
  - tqdm
