"""Converts a trained model to merged safetensors, GGUF and an Ollama Modelfile."""
