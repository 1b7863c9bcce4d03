"""The wire forms of OpenAI's API, and of Cohere's for reranking."""
