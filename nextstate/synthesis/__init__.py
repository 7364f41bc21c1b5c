"""Synthetic data: simulated trajectories, scaled starts, fictional worlds, and chat data for agents."""
