"""Answers from logs alone: what they settle, and how sure each answer is. docs/grounding.md has the method."""
