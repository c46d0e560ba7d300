# Ray Data's randomize_block_order(), split over 8 workers, with iter_batches(local_shuffle_buffer_size=100_000).
version: 1
source:
  path: data/criteo/day_{0..22}.parquet
  fields: [label]
batch_size: 65_536
shuffle: {type: Buffer, size: 100_000, lanes: 8, shuffle_blocks: true}
epochs: null
