"""Agents that learn tasks in the simulator, and are tested in the real environment."""
