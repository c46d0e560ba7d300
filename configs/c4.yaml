# C4 as it ships, in gzipped JSON Lines, packed into rows of 2,048 tokens. It needs the extra text.
# Each file is unpacked once into the cache folder; set JAXSHARD_CACHE to a disk with room for that.
version: 1
source:
  path: data/c4/en
  format: jsonl
  split: train
  pack: {field: text, length: 2048, end_token: 0, tokenizer: tokenizer.json}
batch_size: 256
shuffle: true
