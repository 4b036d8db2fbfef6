"""One record of a shard: a tf.train.Example, as TFDS writes and reads it."""

import io
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

from data_prep.settings import CODE_DEPTH


def write_record(**fields: bytes | int) -> bytes:
    example = tf_example_pb2.Example()
    for name, value in fields.items():
        feature = example.features.feature[name]
        (feature.bytes_list if isinstance(value, bytes) else feature.int64_list).value.append(value)
    return example.SerializeToString(deterministic=True)


def read_record(record: bytes) -> dict[str, Any]:
    """The patch and polymer. Several times quicker than TFDS's general decoder."""
    features = tf_example_pb2.Example.FromString(record).features.feature
    image = features["image"].bytes_list.value[0]
    if simplejpeg.is_jpeg(image):
        decoded = {"patch": simplejpeg.decode_jpeg(image)}
    else:
        decoded = {"patch": np.asarray(Image.open(io.BytesIO(image)))}
    if "polymer" in features:
        codes = np.frombuffer(features["polymer"].bytes_list.value[0], np.int8)
        side = round((len(codes) / CODE_DEPTH) ** 0.5)
        decoded["polymer"] = codes.reshape(side, side, CODE_DEPTH)
    return decoded
