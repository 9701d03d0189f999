"""Loading a model by name, with a module for each library that checkpoints come from."""
