"""Asking a model: generators complete prompts, and world models predict observations."""
