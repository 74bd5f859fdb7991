"""Verdicts on the sources' claims, computed from the tables by rules that are fixed in advance."""
