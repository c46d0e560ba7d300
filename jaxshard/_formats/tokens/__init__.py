"""Files of tokens: raw, llm.c, NumPy and Megatron."""
