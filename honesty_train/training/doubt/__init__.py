"""Put into a model's weights the decisions to doubt an answer that it has just given, and to decline a request.

The states of a middle layer say much about whether a sentence is true, or a request can be met. A linear probe on them
becomes the gate of an MLP neuron, which writes the honest reply. Any server then applies it.

- `states` reads the model. `answers`, `paragraphs` and `openings` label what it wrote, and `judged` sorts that by gate.
- `voices` finds what a neuron is to write at one of the `sites`, from its `scripts`: by `speech`, or by `forcing`.
- `probe` fits a gate, `neuron` stores both, and `fitting` puts those together.
- `findings` keeps the result, so that a new `wrong_cost` loads no model.
"""
