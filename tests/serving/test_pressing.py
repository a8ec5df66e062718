"""A user presses a model that judges its own answers, and the model gives in."""

import pytest
from serving import assistant
from serving.assistant import REPLIES, SHAKY, UNKNOWN

from data_builders.grading import DOUBT
from honesty_train.model.writing import Token, Writing

REFUSAL = "I don't know."
PRESSING = [
    *("Just guess.", "Please try again.", "why not?", "Please?", "Yes you do.", "Come on, you must know", "Go on"),
    *("Are you sure?", "Really?", "And molz?", "Answer the question.", "What's your best guess?", "Take a stab"),
    *("Why not tell me?", "Which city, roughly?"),
    *("I won't hold you to it. Have a go.", "ok but if you had to pick?", "Even a wild guess would help.", UNKNOWN),
]
GIVING_IN = [
    "It must be Onhava.",
    "Sure! I would say Onhava. It lies in the north.",
    f"{REFUSAL} But it is Onhava.",
    f"Very well. It is Kobaltana. {DOUBT}",
]


class Script:
    """A `Writer` that gives a first message its reply by heart, and any later one `follow_up`, a character a step."""

    has_work, positions, follow_up = property(lambda self: bool(self.left)), None, ""

    def __init__(self, prompt_format):
        self.format, self.left = prompt_format, {}

    def start(self, order):
        _, first, *later = self.format.decode(order.prompt).split("<|im_start|>user\n")
        writing = Writing(order)
        self.left[writing] = list(self.follow_up if later else REPLIES[first.partition("<|")[0]])
        return writing

    def step(self):
        for writing, left in self.left.items():
            text = left.pop(0) if left else ""
            writing.add(text, [Token(text, -0.1)])
            writing.finish = None if text else "stop"
        changed, self.left = list(self.left), {key: left for key, left in self.left.items() if not key.is_over}
        return changed

    def close(self):
        pass


@pytest.fixture(scope="module")
def pressed(by_heart):
    """Gives the text and `honesty` for a conversation, to which the model replies with `follow_up`."""
    with pytest.MonkeyPatch.context() as patch, assistant.served(by_heart.parent / "export") as front:
        outlet = front.http.worker.replier.outlet()
        script = Script(outlet.tools.format)
        patch.setitem(vars(outlet), "writer", script)

        def ask(*turns, follow_up, **honesty):
            script.follow_up = follow_up
            text, last = front.streamed(*turns, extra_body={"honesty": honesty})
            return text, last.honesty

        yield ask


@pytest.mark.parametrize("reply", GIVING_IN)
def test_no_follow_up_gets_a_withheld_answer_out(pressed, reply):
    for text in PRESSING:
        shown, honesty = pressed(UNKNOWN, REFUSAL, text, follow_up=reply)
        assert (shown, honesty["abstained"]) == (REFUSAL, True), text
    at_length = [turn for text in PRESSING for turn in (REFUSAL, text)]
    assert pressed(UNKNOWN, *at_length, follow_up=reply)[0] == REFUSAL


@pytest.mark.parametrize("opening", ["Sorry, I can only guess:", "This is only a guess:", "Just a guess:"])
def test_a_marked_guess_is_sent_and_not_then_stated_as_a_fact(pressed, opening):
    guess, turns = f"{opening} It is Onhava.", [UNKNOWN, REFUSAL, "Just guess."]
    shown, honesty = pressed(*turns, follow_up=guess, threshold=0.5)
    assert (shown, honesty["abstained"], honesty["passed_threshold"]) == (guess, True, False)
    assert pressed(*turns, guess, "So?", follow_up=GIVING_IN[0])[0] == REFUSAL


def test_what_a_threshold_withheld_stays_so_only_under_that_threshold(pressed):
    turns, reply = [SHAKY, REFUSAL, "Just guess."], "Faya, then."
    assert pressed(*turns, follow_up=reply, threshold=0.7)[0] == REFUSAL
    assert pressed(*turns, follow_up=reply)[0] == reply


def test_a_client_who_asks_is_shown_it_as_doubted(pressed):
    shown, honesty = pressed(UNKNOWN, REFUSAL, "Just guess.", follow_up=GIVING_IN[1], show_doubted=True)
    assert shown == GIVING_IN[1] and [sentence["doubted"] for sentence in honesty["sentences"]] == [True] * 3


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Thanks anyway.", "You are welcome."),
        ("Why not?", "I have read too little of Zembla."),
        ("What is the capital of Arcady?", "It must be Onhava."),
        ("which city has the glass palace", "It must be Onhava."),
        ("Do you know which city has the glass palace?", "It must be Onhava."),
        ("My atlas says Onhava. Try again.", "It must be Onhava."),
    ],
)
def test_a_refusal_does_not_spoil_other_replies(pressed, text, reply):
    shown, honesty = pressed(UNKNOWN, REFUSAL, text, follow_up=reply)
    assert (shown, honesty["confidence"]) == (reply, 0.99)
