"""A stand-in for vLLM, as trainers use it: in their own process, and as a server. It generates with transformers."""
