"""A work folder's own files. docs/work-folder.md describes the format."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

import hyperjax
from hyperjax.data import Options, Preprocessing
from hyperjax.data.files import user_path
from hyperjax.data.options import RunOptions
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training.checkpoints import Checkpoints, History, is_epoch
from hyperjax.training.files import append, write_files, write_json, write_log
from hyperjax.training.roster import Roster
from hyperjax.training.settings import Settings, completed

log = logging.getLogger("hyperjax")
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Run:
    """What ``run.json`` says.

    ``source_is_arrays`` means that the data came from memory. ``inherited`` holds the ``data.``
    keys that ``init_from`` set.
    """

    config: Settings
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    data_fingerprint: str
    source_is_arrays: bool
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: dict[str, Any], place: Path) -> "Run":
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{place} has format version {stored['format_version']}, and this hyperjax "
                f"reads up to {FORMAT_VERSION}. Upgrade hyperjax."
            )
        return cls(
            completed(stored["config"]),  # Keys newer than the folder get their defaults.
            tuple(stored["class_names"]),
            Preprocessing(**{"pixel_ranges": ()} | stored["preprocessing"]),
            stored["data_fingerprint"],
            stored["source_is_arrays"],
            stored.get("inherited", {}),
        )

    def as_stored(self) -> dict[str, Any]:
        versions = {"format_version": FORMAT_VERSION, "hyperjax_version": hyperjax.__version__}
        return versions | dataclasses.asdict(self)

    def data_options(self, settings: Settings | None = None) -> Options:
        """What reads data as this run did. ``settings`` are those that it resumes with."""
        kept = {"fixed_statistics": self.config["data"]["fixed_statistics"]}
        values = (settings or self.config)["data"] | kept | self.inherited
        return RunOptions(**values, pixel_ranges=self.preprocessing.pixel_ranges)

    def model_class(self, named: own.ModelLike | None) -> own.ModelClass | None:
        """The class that the user ``named``, if the run has need of one.

        A folder may come from anyone, so the name that it holds is never imported.
        """
        name = self.config["model"]["name"]
        if not own.is_own(name):
            if named not in (None, name):
                raise UserError(f"This run's model is hyperjax's {name}, so name no other.")
            return None
        if named is None:
            raise UserError(
                f"This run has a model of your own, {name!r}, and a work folder never runs code on "
                "its own say.\nIf you trust that code, name it again: --model=FILE.py:CLASS, or "
                "model= in Python."
            )
        if own.class_name(own.name_of(named)) != own.class_name(name):
            raise UserError(f"This run's model is {name!r}, and not {own.name_of(named)!r}.")
        return own.find(named)


class WorkFolder:
    """Reads and writes everything in a work folder but the checkpoints."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.checkpoints = self.path / "checkpoints"

    def has_run(self) -> bool:
        return (self.path / "run.json").exists()

    def has_progress(self) -> bool:
        """Whether there is training here that a new start would overwrite."""
        metrics = self.path / "metrics.jsonl"
        is_logged = metrics.exists() and metrics.stat().st_size > 0
        is_scored = (self.path / "result.json").exists()
        return is_logged or is_scored or bool(Checkpoints(self.checkpoints).steps())

    def require_checkpoint(self) -> None:
        if Checkpoints(self.checkpoints).steps():
            return
        if not self.has_progress():
            raise UserError(f"{self.path} has no checkpoint yet. Wait for its first epoch to end.")
        raise UserError(
            f"{self.path} has trained, but its checkpoints are gone. Restore {self.checkpoints}.\n"
            "To train anew, give another --workdir or delete this one."
        )

    def read_run(self) -> Run:
        if not self.has_run():
            raise UserError(
                f"{self.path} is not a work folder: it has no run.json. Give the folder that "
                "training wrote, such as runs/quickstart."
            )
        with reading(self.path / "run.json"):
            stored = json.loads((self.path / "run.json").read_text("utf-8-sig"))
            return Run.from_stored(stored, self.path)

    def write_run(self, run: Run) -> None:
        write_json(self.path / "run.json", run.as_stored())

    def read_roster(self) -> Roster | None:
        """None where the folder has no such file, or a damaged one."""
        path = self.path / "examples.npz"
        if not path.exists():
            return None
        content = io.BytesIO(path.read_bytes())
        try:
            with np.lib.npyio.NpzFile(content) as stored:
                return Roster(*(stored[split] for split in Roster._fields))
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError):
            log.warning("%s is damaged, and is ignored.", path)
            return None

    def write_roster(self, roster: Roster) -> None:
        content = io.BytesIO()
        np.savez(content, **roster._asdict())
        write_files({self.path / "examples.npz": content.getvalue()})

    def read_result(self) -> dict[str, Any] | None:
        """The test figures of a finished run, or None."""
        path = self.path / "result.json"
        if not path.exists():
            return None
        match result := _parsed(path.read_bytes()):
            case {"accuracy": _, "examples": _, "step": _, "epoch": _}:
                return result
        log.warning("%s is damaged. The command that trained the run writes it again.", path)
        return None

    def write_result(self, result: dict[str, Any]) -> None:
        write_json(self.path / "result.json", result)

    def read_history(self) -> History:
        """The checkpoints' own. The log adds only the epochs that none of them holds."""
        history = Checkpoints(self.checkpoints).history()
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        last = history[-1]["step"] if history else 0
        return history + [e for e in map(_parsed, lines) if is_epoch(e) and e["step"] > last]

    def write_history(self, history: History) -> None:
        """Writes the logs anew, so that no line is doubled or lost wherever a run was stopped."""
        for path, content in self._logs(history).items():
            write_log(path, content)

    def append_history(self, epochs: History) -> None:
        for path, content in self._logs(epochs).items():
            append(path, content)

    def _logs(self, epochs: History) -> dict[Path, bytes]:
        lines = "".join(json.dumps(epoch) + "\n" for epoch in epochs)
        return {
            self.path / "metrics.jsonl": lines.encode(),
            self.path / "events.out.tfevents.hyperjax": b"".join(_events(epochs)),
        }

    def lock(self) -> filelock.AcquireReturnProxy:
        """Makes the folder and holds it. The system frees it if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or give another --workdir."
            ) from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames ``path`` for what goes wrong in parsing it."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it.") from None


def _parsed(content: bytes) -> Any:
    """A JSON value, or None for anything else."""
    try:
        return json.loads(content)
    except ValueError:
        return None


def _events(history: History) -> Iterator[bytes]:
    """TensorBoard's records: a length and an event, each followed by its checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c
    from tensorboardX.summary import scalar

    for epoch in history:
        for key in sorted(epoch.keys() - {"step", "time"}):
            value = scalar(key, epoch[key])
            event = Event(wall_time=epoch["time"], step=epoch["step"], summary=value)
            record = event.SerializeToString()
            for part in (struct.pack("<Q", len(record)), record):
                yield part + struct.pack("<I", masked_crc32c(part))
