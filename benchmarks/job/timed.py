"""One contender's run and export, in a process of its own. It imports whichever checkout is on the path."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

from honesty_train import cli, runtime
from honesty_train.pipeline.engine import runner


def count_tokens():
    """Gives a list that gets the tokens of each pass through a decoder layer, divided by the number of layers.

    Graders do not count, and a CUDA graph's replays are not seen.
    """
    from transformers import GenerationMixin, GradientCheckpointingLayer, PreTrainedModel

    sizes, post_init = [], PreTrainedModel.post_init

    def watch(layer, count):
        def counted(hidden_states, *arguments, **keywords):
            sizes.append(hidden_states[..., 0].numel() / count)
            return forward(hidden_states, *arguments, **keywords)

        forward, layer.forward = layer.forward, counted  # a hook would keep a CUDA graph from being captured

    def watched(model):
        post_init(model)
        if isinstance(model, GenerationMixin):
            layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
            for layer in layers:
                watch(layer, len(layers))

    PreTrainedModel.post_init = watched
    return sizes


def main(folder, contender, recipe, *keys):
    runtime.share_the_cores()  # as the command does, before torch is imported
    getattr(runtime, "use_huge_pages", dict)()
    sizes, stages, run_stage = count_tokens(), [], runner._run_stage
    if contender == "plain":
        from benchmarks.job import plain

        keys = [*keys, *plain.install()]

    def timed(name, work, *arguments):
        sizes.clear()
        started = time.perf_counter()
        result = work(*arguments)
        stages.append([name, time.perf_counter() - started, round(sum(sizes))])
        return result

    with mock.patch.object(runner, "_run_stage", lambda *given: timed(given[2].name, run_stage, *given)):
        status = cli.main(["run", recipe, *keys, f"--output_dir={folder}/run"])
    status = status or timed("export", cli.main, ["export", f"{folder}/run", f"{folder}/export"])
    Path(folder, "stages.json").write_text(json.dumps(stages))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
