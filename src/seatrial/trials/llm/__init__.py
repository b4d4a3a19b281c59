"""The `llm` trial: a whole model on one engine, judged before it is timed and again afterwards."""
