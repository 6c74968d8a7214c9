"""The records of TensorBoard's event files: each epoch's figures, the config, and pictures."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import scalar, text


def epoch_records(epoch: Mapping[str, Any]) -> Iterator[bytes]:
    for key in sorted(epoch.keys() - {"step", "time"}):
        yield _record(scalar(key, epoch[key]), epoch)


def config_record(config: Mapping[str, Any], time: float) -> bytes:
    """Indented, so that Markdown shows every value as the text that it is."""
    lines = "\n".join(f"{key} = {json.dumps(x)}" for key, x in config.items() if x is not None)
    return _record(text("config", textwrap.indent(lines, "    ")), {"step": 0, "time": time})


def picture_record(name: str, png: bytes, epoch: Mapping[str, Any]) -> bytes:
    image = Summary.Image(encoded_image_string=png)
    return _record(Summary(value=[Summary.Value(tag=name, image=image)]), epoch)


def _record(summary: Summary, epoch: Mapping[str, Any]) -> bytes:
    return Event(wall_time=epoch["time"], step=epoch["step"], summary=summary).SerializeToString()
