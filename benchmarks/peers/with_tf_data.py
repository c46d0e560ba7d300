"""tf.data, on a copy in TFRecord."""

import itertools

import tensorflow as tf

from peers.common import Job, packed_records
from workloads import SIDE


def prepare(job: Job) -> None:
    records = packed_records(job)
    for number in range(len(job.files)):
        with tf.io.TFRecordWriter(str(job.prepared / f"{number:05d}.tfrecord")) as writer:
            for record in itertools.islice(records, job.workload.records // len(job.files)):
                writer.write(record)


def _label(records):
    return tf.io.decode_raw(tf.strings.substr(records, 0, 4), tf.int32)[..., 0]


def _payload(records):
    return tf.strings.substr(records, 4, -1)


def _image(record) -> dict:
    jpeg = _payload(record)
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(jpeg),
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    crop = tf.image.decode_and_crop_jpeg(jpeg, tf.concat([start[:2], size[:2]], 0), channels=3)
    pixels = tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8)
    return {"jpg": tf.image.random_flip_left_right(pixels), "cls": _label(record)}


def _rows(records) -> dict:
    rows = tf.io.decode_raw(records, tf.int32)
    return {"cls": rows[:, 0], "values": rows[:, 1:]}


def batches(job: Job):
    workload = job.workload
    files = tf.data.Dataset.list_files(str(job.prepared / "*.tfrecord")).repeat()
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=len(job.files)).shuffle(workload.buffer)
    if workload.has_images:
        made = records.map(_image, tf.data.AUTOTUNE).batch(workload.batch)
    elif workload.payload:
        made = records.batch(workload.batch).map(lambda each: {"bin": _payload(each), "cls": _label(each)})
    else:
        made = records.batch(workload.batch).map(_rows)
    return made.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()
