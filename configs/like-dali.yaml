# DALI's readers.webdataset(random_shuffle=True, initial_fill=10_000, num_shards=8, stick_to_shard=True):
# each pipeline reads its own part of the files in order, through a buffer of its own.
version: 1
source:
  path: data/imagenet/train-*.tar
  fields: ["jpg;jpeg;png", cls]
batch_size: 1024
shuffle: {type: Buffer, size: 10_000, lanes: 8, shuffle_blocks: false}
epochs: null
