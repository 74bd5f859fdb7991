"""Verdicts on the sources' claims, computed from the tables."""
