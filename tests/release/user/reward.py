"""A reward function as in docs/teachers.md. It keeps GSPO's figures independent of the offline rubric."""

from difflib import SequenceMatcher


def similarity(case):
    assert case.trajectory.turns[case.turn].observation == case.truth
    return SequenceMatcher(None, case.truth, case.prediction).ratio()
