import tiny

from data_builders.records import Question
from honesty_train.model.attempts import attempts_without_refusing
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings, SampleSettings


def test_a_refusals_first_token_is_banned_only_at_the_start(tokenizer):
    network = tiny.make_model("llama", tokenizer)
    (first,), (second,) = tokenizer.encode("I"), tokenizer.encode("teal")

    def prefer(_module, _inputs, logits):
        logits[..., first] += 200
        logits[..., second] += 100

    network.lm_head.register_forward_hook(prefer)
    for token_tree in (True, False):
        model = LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)
        asker = Asker(model, SampleSettings(n=0, max_new_tokens=3), seed=0)
        (attempt,) = attempts_without_refusing(asker, model, [Question("1", "Who?", ("Elizabeth I",))], [first])
        assert attempt.text == "tealII"
