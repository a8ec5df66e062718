"""A trainer's forward pass: on the token tree, with NEFTune's noise."""
