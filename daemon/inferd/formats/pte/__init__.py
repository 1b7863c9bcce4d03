"""ExecuTorch programs: `.pte`, with weights in a `.ptd` beside it if the exporter put them there."""
