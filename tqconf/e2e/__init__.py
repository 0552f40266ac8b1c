"""The end-to-end layer's harness: the server under test, prompts, the checks of their answers, and timing."""
