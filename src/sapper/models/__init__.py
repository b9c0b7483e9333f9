"""A user's model as an oracle (its own `predict`) and, where it can be read, an encoder and a core."""
