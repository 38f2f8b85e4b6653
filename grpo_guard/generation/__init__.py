"""Generation outside the training step: from a trainer, a vLLM engine or an OpenAI-compatible server."""
