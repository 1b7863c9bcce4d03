"""Tasks with text: embeddings, reranking and generation. Their libraries are the extra `text`."""
