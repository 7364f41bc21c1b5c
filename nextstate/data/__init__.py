"""Trajectories: importing, filtering, rendering and tokenising them."""
