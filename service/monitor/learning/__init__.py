"""Learning a network from its tap, and changing the model in use."""
