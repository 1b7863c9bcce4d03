"""Text and speech over HTTP, beside the libraries that a user might call instead."""
