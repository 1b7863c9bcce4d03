"""Rewrites from graph to graph. `pipeline` lists them, so that a worker can import one without the others."""
