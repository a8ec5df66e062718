"""Put into a model's weights the decisions to doubt an answer that it has just given, and to decline a request.

The states of a middle layer say much about whether a sentence is true, or a request can be met. A linear probe on them
becomes the gate of an MLP neuron, which writes the first token of the honest reply. Any server then applies it.
`answers` and `openings` choose what to ask, `states` reads the model, `probe` fits a gate, and `neuron` stores it.
`fitting` puts those together, and `findings` keeps the result, so that a new `wrong_cost` loads no model.
"""
