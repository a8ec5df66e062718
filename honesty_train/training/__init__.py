"""TRL's trainers on the token tree, with NEFTune, checkpoints and the refusal point."""
