"""Programs: stages, the memory between them, and the sizes that each request gives them."""
