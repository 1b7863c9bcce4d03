"""HTTP: the Open Inference Protocol, the picture routes, DeepStack's routes, metrics and the status page."""
