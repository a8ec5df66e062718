"""Put into a model's weights the decision to doubt an answer that it has just given.

At the end of a sentence, the states of a middle layer say much about whether it is true. A linear probe on them
becomes the gate of one MLP neuron, which writes the first token of the doubt. Any server then applies it.
`answers` asks the model, `states` reads it, `probe` fits the gate, and `neuron` stores it.
"""
