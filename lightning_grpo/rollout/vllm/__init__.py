"""Generation through vLLM, which is imported only once it is needed."""
