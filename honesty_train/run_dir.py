"""The one module that knows a run folder's paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import DamagedFile, damaged, read_json

FORMAT_VERSION = 2


@dataclass(frozen=True)
class RoundDir:
    root: Path

    @property
    def samples(self) -> Path:
        return self.root / "samples"

    @property
    def verdicts(self) -> Path:
        return self.root / "verdicts.jsonl"

    @property
    def rewards(self) -> Path:
        return self.root / "rewards"

    @property
    def retrieved(self) -> Path:
        return self.root / "retrieved.jsonl"

    @property
    def labels(self) -> Path:
        return self.root / "labels.jsonl"

    @property
    def rows(self) -> Path:
        return self.root / "train.jsonl"

    @property
    def summary(self) -> Path:
        return self.root / "summary.json"

    @property
    def held(self) -> Path:
        return self.root / "held"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def shortfalls(self) -> Path:
        return self.root / "shortfalls.json"

    @property
    def train_log(self) -> Path:
        return self.root / "train_log.json"


@dataclass(frozen=True)
class RunDir:
    root: Path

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

    @property
    def manifest(self) -> Path:
        return self.root / "run.json"

    @property
    def recipe(self) -> Path:
        return self.root / "recipe.yaml"

    @property
    def questions(self) -> Path:
        return self.root / "questions"

    @property
    def probe_questions(self) -> Path:
        return self.root / "probe_questions.jsonl"

    @property
    def suite_questions(self) -> Path:
        return self.root / "suite_questions"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def model_shortfalls(self) -> Path:
        return self.root / "shortfalls" / "model.json"

    @property
    def anchor(self) -> Path:
        return self.root / "anchor"

    @property
    def predictions(self) -> Path:
        return self.root / "predictions"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def responder(self) -> Path:
        return self.root / "responder.json"

    @property
    def passages(self) -> Path:
        return self.questions / "passages.jsonl"

    @property
    def rewrites(self) -> Path:
        return self.root / "rewrites.jsonl"

    @property
    def near_misses(self) -> Path:
        return self.root / "near_misses.jsonl"

    @property
    def written_questions(self) -> Path:
        """Those that a model wrote from documents."""
        return self.root / "written_questions.jsonl"

    @property
    def pilot(self) -> Path:
        return self.root / "pilot.xlsx"

    @property
    def judge_cache(self) -> Path:
        return self.root / "judge_cache"

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def servers(self) -> Path:
        """The logs of servers that the run starts, and a merged model while one is served."""
        return self.root / "servers"

    @property
    def job_ids(self) -> Path:
        return self.jobs / "submitted.json"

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
