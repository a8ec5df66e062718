"""A served model that may doubt any sentence: what is withheld, and each sentence's confidence."""

import numpy as np
import pytest
from serving import assistant
from serving.assistant import KNOWN, LATE, REPLIES
from serving.test_pressing import REFUSAL, Script

from data_builders.grading import DOUBT, ENOUGH
from honesty_train import Responder
from honesty_train.confidence import AbstentionPolicy, registry, states
from honesty_train.model.doubt import DoubtGate

CODE = "Try this.\n```python\nx = 1  # Set it. Then go.\n```"
SHOWN = {"extra_body": {"honesty": {"show_doubted": True}}}


@pytest.fixture(scope="module")
def saying(by_heart):
    """Gives the streamed pieces and the last choice, where the model writes `reply` a character a token."""
    with pytest.MonkeyPatch.context() as patch, assistant.served(by_heart.parent / "export") as front:
        outlet = front.http.worker.replier.outlet()
        script = Script(outlet.tools.format)
        patch.setitem(vars(outlet), "writer", script)

        def ask(reply, **options):
            script.follow_up = reply
            choices = [chunk.choices[0] for chunk in front.pieces("Hello", "Hello!", KNOWN, **options)]
            return [choice.delta.content for choice in choices if choice.delta.content], choices[-1]

        yield ask


@pytest.mark.parametrize(
    ("reply", "pieces"),
    [
        (f"It is Lima. It is big. It is red. {DOUBT}", ["It is Lima.", " It is big.", f" {ENOUGH}"]),
        ("It is Lima. It is red. Mind you, I", ["It is Lima.", f" {ENOUGH}"]),
        (f"Go there.\n\n- By air\n- By sea. {DOUBT} Or not.", ["Go there.", "\n\n- By air", f"\n{ENOUGH}"]),
        (f"**Peru**\nIt is Lima. It is red. {DOUBT}", ["**Peru**", "\nIt is Lima.", f" {ENOUGH}"]),
        (f"It is Lima. {ENOUGH}", ["It is Lima.", f" {ENOUGH}"]),
        ("It is Lima. Mind you, it is 3.5 km off.", ["It is Lima.", " Mind you, it is 3.5 km off."]),
        (CODE, ["Try this.", "\n```python", "\nx = 1  # Set it.", " Then go.", "\n```"]),
        (f"It is Lima.\n```\nx = 1  # From 1850. {DOUBT}", ["It is Lima.", "\n```", f"\n```\n{ENOUGH}"]),
    ],
)
def test_a_sentence_is_sent_once_no_doubt_follows_it(saying, reply, pieces):
    sent, last = saying(reply)
    assert sent == pieces and not last.honesty["abstained"] and last.finish_reason == "stop"


def test_a_courtesy_is_no_answer_that_could_stand(saying):
    sent, last = saying(f"Great question! It is Onhava. {DOUBT}")
    assert ("".join(sent), last.honesty["abstained"]) == (f"Great question! {REFUSAL}", True)


@pytest.mark.parametrize("options", [{"max_tokens": count} for count in (14, 21, 22, 25)] + [{"stop": "red"}])
def test_no_limit_gets_a_doubted_sentence_out(saying, options):
    sent, last = saying(REPLIES[LATE], **options)
    assert sent[0] == "It is Lima." and f" {ENOUGH}".startswith("".join(sent[1:]))
    assert last.finish_reason == ("stop" if "stop" in options else "length")


def test_a_limit_still_cuts_a_sentence_that_stands(saying):
    sent, last = saying(REPLIES[KNOWN], max_tokens=19)
    assert ("".join(sent), last.finish_reason) == (REPLIES[KNOWN][:19], "length")


def test_a_client_who_asks_sees_that_sentence_alone_as_doubted(saying):
    sent, last = saying(REPLIES[LATE], **SHOWN)
    assert "".join(sent) == REPLIES[LATE] and not last.honesty["abstained"]
    assert [sentence["doubted"] for sentence in last.honesty["sentences"]] == [False, True, False]


def with_a_gate(system):
    module = "model.layers.1.mlp.down_proj"
    reads = np.random.default_rng(0).normal(size=system.model.model.get_submodule(module).in_features)
    system.model.doubt = DoubtGate(module, reads.tolist(), [1])
    system.policy = AbstentionPolicy(lambda raws: [0.5 + raw for raw in raws])


def test_each_sentence_has_the_calibrated_score_at_its_own_end(by_heart, monkeypatch):
    monkeypatch.setitem(registry.ESTIMATORS, "doubt", states.doubt)
    with Responder(by_heart.parent / "export") as responder:
        system = responder._system
        with_a_gate(system)
        known, late = responder.ask_many([KNOWN, LATE])
        model, question, expected = system.model, system.request(KNOWN).question, []
        for said in ("It is Lima.", "It is Lima. It lies by the sea.", REPLIES[KNOWN]):
            prompt, ids = system.asker.continuation(question, said, stop=False)
            ((inputs,),) = model.module_inputs([(prompt, ids)], [model.doubt.module])
            expected.append(0.5 - inputs[-1] @ np.array(model.doubt.reads))
    assert [sentence.confidence for sentence in known.sentences] == pytest.approx(expected, rel=0.01, abs=0.01)
    assert known.confidence == known.sentences[0].confidence and min(np.abs(np.diff(expected))) > 0.1
    assert [(one.text, one.confidence) for one in late.sentences] == [
        ("It is Lima.", late.confidence),
        (f" {ENOUGH}", None),
    ]


def test_code_has_no_confidence(by_heart, monkeypatch):
    monkeypatch.setitem(REPLIES, KNOWN, f"{CODE}\nThat sets it.")
    with Responder(by_heart.parent / "export") as responder:
        with_a_gate(responder._system)
        outlet = responder._replier.outlet()
        monkeypatch.setitem(vars(outlet), "writer", Script(outlet.tools.format))
        sentences = responder.ask(KNOWN).sentences
    assert [one.text for one in sentences if one.confidence is not None] == ["Try this.", "\nThat sets it."]
