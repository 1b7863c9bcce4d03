"""Work whose size changes with each request: sentences, lines of print, speech and tokens."""
