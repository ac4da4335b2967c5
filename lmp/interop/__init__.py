"""Internal: reading and writing the files of transformers and llama.cpp, for any model."""
