"""Internal: import and export, for transformers, llama.cpp and Ollama. Start at families.py."""
