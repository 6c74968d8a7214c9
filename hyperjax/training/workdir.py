"""A work folder's own files. docs/work-folder.md describes the format."""

import contextlib
import dataclasses
import json
import logging
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import flax.linen as nn

import hyperjax
from hyperjax.data import (
    Dataset,
    Options,
    Preprocessing,
    RunOptions,
    SourceLike,
    open_dataset,
    user_path,
)
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training.building import create_model
from hyperjax.training.checkpoints import Checkpoint, Checkpoints, History, is_epoch
from hyperjax.training.files import append, write_files, write_json, write_log
from hyperjax.training.lineage import Lineage
from hyperjax.training.migration import migrate
from hyperjax.training.model_fields import without_removed
from hyperjax.training.roster import Roster
from hyperjax.training.settings import Settings, completed

log = logging.getLogger("hyperjax")
FORMAT_VERSION = 3
PARENTS = ("init_from", "teacher")
_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class Run:
    """What ``run.json`` says. docs/work-folder.md explains each field."""

    config: Settings
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    data_fingerprint: str
    source_is_arrays: bool
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)
    keeps_out_seen: bool = True
    defaulted_fields: tuple[str, ...] = ()
    parent_checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    optimiser_probe: dict[str, Any] | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any], place: Path) -> "Run":
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{place} has format version {stored['format_version']}, and this hyperjax "
                f"reads up to {FORMAT_VERSION}. Upgrade hyperjax."
            )
        is_sealed = "model_checksum" in stored or stored["format_version"] >= 3
        if is_sealed and stored["model_checksum"] != _checksum(stored):
            raise UserError(
                f"{place} is damaged: its classes, preprocessing or model options differ from "
                "their checksum. Restore it."
            )
        stored = migrate(stored)
        return cls(
            completed(stored["config"]),  # Keys newer than the folder get their defaults.
            tuple(stored["class_names"]),
            Preprocessing(**stored["preprocessing"]),
            stored["data_fingerprint"],
            stored["source_is_arrays"],
            stored.get("inherited", {}),
            stored.get("keeps_out_seen", False),
            tuple(stored.get("defaulted_fields", ())),
            stored.get("parent_checksums", {}),
            stored.get("optimiser_probe"),
        )

    def as_stored(self) -> dict[str, Any]:
        versions = {"format_version": FORMAT_VERSION, "hyperjax_version": hyperjax.__version__}
        stored = versions | dataclasses.asdict(self)
        return stored | {"model_checksum": _checksum(stored)}

    def open_dataset(
        self,
        source: SourceLike,
        lineage: Lineage,
        settings: Settings | None = None,
        check: Callable[[tuple[int, ...], int], None] | None = None,
    ) -> Dataset:
        """``source``, split as this run split it. ``settings`` are those that it resumes with."""
        ancestors = lineage.ancestors if self.keeps_out_seen else None
        return open_dataset(source, self.data_options(settings), check=check, ancestors=ancestors)

    def data_options(self, settings: Settings | None = None) -> Options:
        """What reads data as this run did. ``settings`` are those that it resumes with."""
        kept = {"fixed_statistics": self.config["data"]["fixed_statistics"]}
        values = (settings or self.config)["data"] | kept | self.inherited
        return RunOptions(**values, pixel_ranges=self.preprocessing.pixel_ranges)

    def model(self, kind: own.ModelClass | None) -> nn.Module:
        return create_model(without_removed(self.config, kind), len(self.class_names), kind)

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


def _checksum(stored: dict[str, Any]) -> int:
    """Of all that turns the weights into a prediction."""
    options = {key: value for key, value in stored["config"]["model"].items() if key != "name"}
    parts = [stored["class_names"], stored["preprocessing"], options]
    return zlib.crc32(json.dumps(parts, sort_keys=True).encode())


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

    def best_checkpoint(self) -> Checkpoint:
        self.require_checkpoint()
        return Checkpoints(self.checkpoints).best(self.read_history())

    def read_run(self) -> Run:
        if not self.has_run():
            raise UserError(
                f"{self.path} is not a work folder: it has no run.json. Give the folder that "
                "training wrote, such as runs/quickstart."
            )
        with reading(self.path / "run.json"):
            stored = json.loads((self.path / "run.json").read_text("utf-8-sig"))
            return Run.from_stored(stored, self.path / "run.json")

    def write_run(self, run: Run) -> None:
        write_json(self.path / "run.json", run.as_stored())

    def read_roster(self) -> Roster | None:
        return self._read_archive("examples.npz", Roster.from_bytes)

    def read_lineage(self) -> Lineage | None:
        return self._read_archive("seen.npz", Lineage.from_bytes)

    def write_examples(self, roster: Roster, lineage: Lineage) -> None:
        files = {"examples.npz": roster.to_bytes(), "seen.npz": lineage.to_bytes()}
        write_files({self.path / name: content for name, content in files.items()})

    def _read_archive(self, name: str, parse: Callable[[bytes], _Record]) -> _Record | None:
        """None where the folder has no such file, or a damaged one."""
        path = self.path / name
        if not path.exists():
            return None
        content = path.read_bytes()
        try:
            return parse(content)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError):
            log.warning("%s is damaged, and is ignored.", path)
            return None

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
