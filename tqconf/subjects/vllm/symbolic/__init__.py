"""The build's real `vllm serve` with no GPU. Only the model's arithmetic is replaced, by symbols."""
