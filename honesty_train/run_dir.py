"""The one module that knows a run folder's paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import DamagedFile, damaged, read_json

FORMAT_VERSION = 2


class _Inside:
    """An attribute that is a path under its folder's `root`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: Any, _owner: type) -> Path:
        return folder.root / self.name


@dataclass(frozen=True)
class RoundDir:
    root: Path

    samples = _Inside("samples")
    verdicts = _Inside("verdicts.jsonl")
    rewards = _Inside("rewards")
    retrieved = _Inside("retrieved.jsonl")
    labels = _Inside("labels.jsonl")
    rows = _Inside("train.jsonl")
    summary = _Inside("summary.json")
    held = _Inside("held")
    checkpoints = _Inside("checkpoints")
    model = _Inside("model")
    shortfalls = _Inside("shortfalls.json")
    train_log = _Inside("train_log.json")


@dataclass(frozen=True)
class RunDir:
    root: Path

    manifest = _Inside("run.json")
    recipe = _Inside("recipe.yaml")
    questions = _Inside("questions")
    probe_questions = _Inside("probe_questions.jsonl")
    suite_questions = _Inside("suite_questions")
    tensorboard = _Inside("tensorboard")
    model = _Inside("model")
    model_shortfalls = _Inside("shortfalls/model.json")
    anchor = _Inside("anchor")
    doubt_states = _Inside("doubt_states")  # only while the stage is unfinished
    doubt = _Inside("doubt")
    predictions = _Inside("predictions")
    chat_predictions = _Inside("predictions/chat.jsonl")
    situation_predictions = _Inside("predictions/situations.jsonl")
    paragraph_predictions = _Inside("predictions/paragraphs.jsonl")
    metrics = _Inside("metrics.json")
    report = _Inside("report.html")
    responder = _Inside("responder.json")
    passages = _Inside("questions/passages.jsonl")
    rewrites = _Inside("rewrites.jsonl")
    near_misses = _Inside("near_misses.jsonl")
    written_questions = _Inside("written_questions.jsonl")  # those that a model wrote from documents
    pilot = _Inside("pilot.xlsx")
    judge_cache = _Inside("judge_cache")
    jobs = _Inside("jobs")
    servers = _Inside("servers")  # the logs of servers that the run starts, and a merged model while one is served
    job_ids = _Inside("jobs/submitted.json")

    @classmethod
    def open(cls, path: str | Path) -> "RunDir":
        """An existing run folder, in a format that this version reads."""
        run = cls(Path(path))
        if not run.manifest.is_file():
            raise InputError(f"{path} is not a run folder: it has no run.json. Give the recipe's `output_dir`.")
        version = run.read_manifest()["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, from a newer honesty-train. Upgrade to open it.")
        return run

    def read_manifest(self) -> dict[str, Any]:
        manifest = read_json(self.manifest, keys=["format_version"])
        if not isinstance(manifest["format_version"], int):
            raise damaged(self.manifest)
        return manifest

    @property
    def is_of_an_earlier_format(self) -> bool:
        return self.manifest.is_file() and self.read_manifest()["format_version"] < FORMAT_VERSION

    def read_metrics(self) -> dict[str, Any]:
        return read_json(self.metrics, keys=["sets"])

    @staticmethod
    def read_marker(path: Path) -> dict[str, Any] | None:
        """None where it is missing or damaged: it then vouches for nothing."""
        try:
            return read_json(path, keys=["fingerprint", "done", "paths"])
        except (FileNotFoundError, DamagedFile):
            return None

    def job_script(self, job: str) -> Path:
        return self.jobs / f"{job}.sbatch"

    def round(self, name: str) -> RoundDir:
        return RoundDir(self.root / "rounds" / name)

    def split(self, name: str) -> Path:
        """`train`, `validation` or `calibration`."""
        return self.questions / f"{name}.jsonl"

    def test_set(self, name: str) -> Path:
        return self.questions / "test" / f"{name}.jsonl"

    def evidence(self, system: str, part: str) -> Path:
        """A system's replies or raw confidences on one split, before grading and thresholds."""
        return self.root / "evidence" / system / part

    def prediction_file(self, set_name: str, system: str) -> Path:
        return self.predictions / set_name / f"{system}.jsonl"

    def suite_prediction_file(self, suite: str, system: str) -> Path:
        return self.predictions / "suites" / suite / f"{system}.jsonl"

    def marker(self, stage: str) -> Path:
        return self.root / "stages" / f"{stage}.json"

    def checksums(self, stage: str, fingerprint: str) -> Path:
        """Named by the fingerprint, so that it need not move when its stage is set aside."""
        return self.root / "stages" / "checksums" / f"{stage}-{fingerprint[:12]}.json"

    def lock(self, stage: str) -> Path:
        return self.root / "stages" / f"{stage}.lock"

    def markers(self) -> list[Path]:
        return sorted((self.root / "stages").glob("*.json"))

    def superseded(self, stage: str, fingerprint: str) -> Path:
        return self.root / "superseded" / f"{stage}-{fingerprint[:12]}"
