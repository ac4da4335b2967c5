"""Internal: read and write the files of transformers and llama.cpp, for any model."""
