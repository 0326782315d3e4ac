# PyTorch and mmcv's compiled CPU ops: the oracles of tests/oracles, and peers in the benchmarks.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - mmcv=2.2.0=cpu*
  - mmengine=0.10.7
  - py-opencv=4.13
  - pytorch=2.10.0=cpu*
  - torchvision=0.26.0
