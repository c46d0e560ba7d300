# Mosaic Streaming's shuffle_algo="py1e", shuffle_block_size=250_000, num_canonical_nodes=8.
# For py1br, write {type: Block, size: 250_000, lanes: 8, jitter: true}; for py1b, leave out jitter.
version: 1
source:
  path: data/imagenet/train-*.tar
  fields: ["jpg;jpeg;png", cls]
batch_size: 1024
shuffle: {type: Sliding, size: 250_000, lanes: 8}
epochs: null
