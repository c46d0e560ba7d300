# C4 as it ships, in gzipped JSON Lines, packed into rows of 2,048 tokens. It needs the extra text.
# tokenizer.json is GPT-2's, whose <|endoftext|> is 50256.
version: 1
source:
  path: data/c4/en
  format: jsonl
  split: train
  pack: {field: text, length: 2048, end_token: 50256, tokenizer: tokenizer.json}
batch_size: 256
shuffle: true
