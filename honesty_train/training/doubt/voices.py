"""Where each neuron lies and what it writes, before any gate is fitted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from honesty_train.progress import Progress
from honesty_train.training.doubt.forcing import forcing_vector
from honesty_train.training.doubt.openings import TIERS, ReadCase, too_rare
from honesty_train.training.doubt.scripts import ScriptWriter
from honesty_train.training.doubt.sites import Site, can_speak
from honesty_train.training.doubt.speech import Script, Speech
from honesty_train.training.doubt.states import Reader, Reading

LEAST_FINISHED = 0.9
GARBLED = 0.5  # a neuron that finishes fewer of its replies does more harm than good
MOST_TRAININGS = 4  # of a vector, one after another, to get there
TEACH_INSTEAD = "With --doubt.cases=0, an SFT round of `situations` teaches them whole."


@dataclass(frozen=True)
class Voice:
    number: int  # of its site
    vector: Tensor
    readings: list[Reading]  # of its replies, from where it fired on
    finished: float  # the share of them whose fixed words the model would say


@dataclass(frozen=True)
class VoiceFinder:
    reader: Reader
    sites: Sequence[Site]
    taught: bool  # a round has taught the words, so a neuron need only bring the first

    def at(self, number: int, scripts: Sequence[Script]) -> Voice | None:
        """None if the site cannot bring the reply."""
        local: Any = self.reader.asker.model
        site = self.sites[number]
        if not site.down:
            return None
        vector, trainings = None, MOST_TRAININGS
        if self.taught:
            down, texts = local.model.get_submodule(site.down), [script.before for script in scripts]
            if (vector := forcing_vector(local.model, down, scripts[0].reply[0], texts, local.on_tree)) is None:
                return None
            trainings *= can_speak(local.model)
        speech, trained = Speech(local, site, scripts, read=self.reader.modules), None
        states, finished = ([], -1.0) if vector is None else speech.rehearse(vector)
        # Even where the token's embedding passes: written weakly, it brings a look-alike, such as "mind" for " Mind".
        for _ in range(trainings):
            trained = speech.train(trained)
            own_states, own_finished = speech.rehearse(trained)
            if not self.taught or own_finished >= max(GARBLED, min(finished, LEAST_FINISHED)):
                vector, states, finished = trained, own_states, own_finished
            if finished >= LEAST_FINISHED:
                break
        if vector is None or (finished < GARBLED and not self.taught):
            return None
        readings = []
        for script, rows in zip(speech.scripts, states, strict=True):
            if script.is_taught:
                # Only later sites read the vector. Up to its own, the state there is one at which it is to fire.
                rows[0, : number + 1] = rows[1, : number + 1]
                readings.append(self.reader.quiet_after([script.reply[0], *script.reply[:-1]], rows))
        return Voice(number, vector, readings, finished)

    def of_openings(
        self, writer: ScriptWriter, cases: Sequence[ReadCase], numbers: Sequence[int]
    ) -> dict[str, Voice | None]:
        """By situation. Each tier takes the next of the sites with these `numbers`, while there is one."""
        rare, voices = too_rare([case for case, _ in cases]), {}
        tiers = {name: tier for tier, names in enumerate(TIERS) for name in names if name not in rare}
        with Progress("doubt: the words", len(tiers), unit="situation") as shown:
            for name, tier in tiers.items():
                scripts = writer.openings([(case, one) for case, one in cases if case.kind == name])
                voices[name] = self.at(numbers[min(tier, len(numbers) - 1)], scripts)
                shown.advance(1)
        return voices


def voices_shortfalls(voices: Mapping[str, Voice | None]) -> Iterator[str]:
    if missing := [name for name, voice in voices.items() if not voice]:
        yield f"No neuron could be made for these situations: {', '.join(missing)}. {TEACH_INSTEAD}"
    if strays := [f"{name} ({v.finished:.0%})" for name, v in voices.items() if v and v.finished < LEAST_FINISHED]:
        yield (
            f"The model would not always finish these replies in the words that it was taught: {', '.join(strays)}. "
            "Train an SFT round, or train it for more steps."
        )
