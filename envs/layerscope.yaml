# One environment serves every rule. Snakemake hands Layerscope's own code to it.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - array-api-compat==1.16.*
      - filelock==4.7.*
      - h5py==3.16.*
      - jinja2==3.1.*
      - matplotlib==3.11.*
      - mlxtend==0.25.*
      - numpy==2.6.*
      - pandas==3.1.*
      - pillow==13.1.*
      - plotly==7.3.*
      - pydantic==2.14.*
      - pyyaml==6.0.*
      - safetensors==0.8.*
      - scikit-learn==1.10.*
      - scipy==1.18.*
      - seaborn==0.13.*
      - threadpoolctl==3.8.*
      - timm==1.1.*
      - torch==2.16.*
      - torchvision==0.29.*
      - tqdm==4.70.*
      - transformers==5.27.*
