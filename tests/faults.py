"""Runs the command line in a child that meets a fault at a chosen point. Points are counted, never timed."""

import contextlib
import dataclasses
import gc
import io
import multiprocessing
import os
import resource
import signal
import sys
from dataclasses import dataclass, field

FILE_EVENTS = {"open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.copyfile"}
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(  # imported once, for all children
    [
        "honesty_train.training.train",
        "honesty_train.pipeline.commands",
        "transformers.models.llama.modeling_llama",
        "sklearn.linear_model",
        "deepspeed",  # accelerate imports it wherever it is installed
    ]
)


@dataclass(frozen=True)
class Fault:
    """Strikes at the `moment`-th file operation or training step from the start of `stage`."""

    kind: str  # `kill`, `pause`, or `full`: from then on no file can grow beyond `room` bytes
    stage: str
    moment: int = 0
    room: int = 0


@dataclass
class Trace:
    status: int | None = None
    log: str = ""
    moments: list = field(default_factory=list)  # the stage of each
    shards: set = field(default_factory=set)  # those begun
    steps: set = field(default_factory=set)
    struck_in: str | None = None


@contextlib.contextmanager
def running(words, folder, fault=None):
    """Gives the child's trace once it has ended or paused. A paused child is killed on leaving."""
    ours, theirs = _forks.Pipe()
    child = _forks.Process(target=_child, args=([str(word) for word in words], str(folder), fault, theirs))
    child.start()
    theirs.close()
    trace = Trace()
    try:
        with contextlib.suppress(EOFError):
            while not (trace.struck_in and fault.kind == "pause"):
                assert ours.poll(600), "the run hangs"
                name, value = ours.recv()
                if name in ("shards", "steps"):
                    getattr(trace, name).add(value)
                elif name == "moments":
                    trace.moments.append(value)
                else:
                    setattr(trace, name, value)
        if not (trace.struck_in and fault.kind == "pause"):
            child.join(600)
            trace.status = child.exitcode
        yield trace
    finally:
        child.kill()
        child.join()


def run(words, folder, fault=None):
    with running(words, folder, fault) as trace:
        return trace


def _child(words, folder, fault, pipe):
    from honesty_train.cli import main
    from honesty_train.pipeline.engine import runner
    from honesty_train.pipeline.engine.stage import Sharded
    from honesty_train.training.callbacks import Checkpointing

    gc.freeze()
    current, countdown, run_stage = None, None, runner._run_stage

    def moment():
        nonlocal countdown
        if current:
            pipe.send(("moments", current))
        if countdown is not None and (countdown := countdown - 1) == -1:
            pipe.send(("struck_in", current))
            if fault.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault.kind == "pause":
                pipe.recv()
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (fault.room, fault.room))

    def on_file_event(event, arguments):
        reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in FILE_EVENTS and not reading and str(arguments[0]).startswith(folder):
            moment()

    def on_step_begin(_, args, state, control, **__):
        pipe.send(("steps", (current, state.global_step)))
        moment()

    def watched_stage(ledger, lenders, stage, part):
        nonlocal current, countdown
        current = stage.name
        if fault and fault.stage == current:
            countdown = fault.moment
        if isinstance(sharded := stage.work, Sharded):

            def work(shard):
                pipe.send(("shards", (current, shard.start)))
                return sharded.work(shard)

            stage.work = dataclasses.replace(sharded, work=work)
        run_stage(ledger, lenders, stage, part)

    runner._run_stage, Checkpointing.on_step_begin = watched_stage, on_step_begin
    sys.addaudithook(on_file_event)
    log = io.StringIO()
    try:
        with contextlib.redirect_stderr(log), contextlib.redirect_stdout(log):
            status = main(words)
    finally:
        pipe.send(("log", log.getvalue()))
    os._exit(status)
