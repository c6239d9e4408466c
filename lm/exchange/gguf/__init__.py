"""Exporting a model as one GGUF file, for llama.cpp and the programs that are built on it."""
