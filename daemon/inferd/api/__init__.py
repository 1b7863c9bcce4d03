"""The HTTP API: the Open Inference Protocol, the plan route and metrics."""
