"""One decoder for Llama, Qwen2 and Qwen3, and the way to its weights."""
