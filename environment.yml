name: gait-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - .  # the libraries come from PyPI, because conda-forge has no current PyTorch for Python 3.14
