"""Made-up stateful APIs, from which a model learns to simulate a tool from a few of its calls."""
