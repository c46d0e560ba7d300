# A language model's mixture, packed into rows of 2,048 tokens, straight from S3. It needs the extras s3 and text.
# Credentials come from the environment, as for the AWS command line; storage_options: can give others.
# tokenizer.json is GPT-2's, whose <|endoftext|> is 50256.
version: 1
index_dir: s3://bucket/indexes # One host counts the tokens, and all use the counts.
cache_dir: cache
cache_bytes: 200GB
mixture:
  sources:
    web:
      path: s3://bucket/web/*.parquet
      where: [[score, ">=", 0.5]]
      pack: {field: text, length: 2048, end_token: 50256, tokenizer: tokenizer.json}
    code:
      path: s3://bucket/code/*.parquet
      subset: {shares: {train: 0.99, valid: 0.01}, take: train}
      pack: {field: text, length: 2048, end_token: 50256, tokenizer: tokenizer.json, mode: best_fit}
  curriculum: # By position, which counts rows. For fixed shares, write weights: {web: 0.7, code: 0.3}.
    0: {web: 0.9, code: 0.1}
    1e6: {web: 0.7, code: 0.3}
  source_field: source
batch_size: 512
shuffle: true
epochs: null # For ever.
