"""How the front starts its child processes, and how messages and tensors pass between them."""
