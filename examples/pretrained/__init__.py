"""Models in plain JAX, with weights from huggingface.co. They know nothing of jaxgraph."""
