# The tokens that nanoGPT's prepare.py writes. A row's first 1,024 are the inputs, and its last 1,024 the targets.
version: 1
source:
  path: data/openwebtext/train.bin
  format: tokens
  dtype: uint16 # The file does not say. Leave it out for llm.c's files, .npy and Megatron's.
  length: 1025
batch_size: 480
shuffle: true
epochs: null # For ever.
