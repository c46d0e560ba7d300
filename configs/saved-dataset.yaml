# A DatasetDict of images that datasets wrote with `save_to_disk("data/saved")`.
version: 1
source:
  path: data/saved
  format: arrow
  split: train
  fields: [image, label]
batch_size: 256
shuffle: Global
epochs: 10
transforms:
  - {type: RandomResizedCrop, field: image, size: 224}
  - {type: RandomFlip, field: image}
