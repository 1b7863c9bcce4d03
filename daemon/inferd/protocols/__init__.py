"""The ways in. A protocol turns its wire form into calls on `inferd.server`, and their results back."""
