"""Fictional worlds: invented facts in SQLite, questions that SQL answers, and a search over those facts."""
