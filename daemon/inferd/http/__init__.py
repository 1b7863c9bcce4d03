"""An HTTP/1.1 server on llhttp, which knows nothing of models."""
