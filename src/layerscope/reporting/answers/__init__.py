"""Answers to the questions that researchers bring, from the tables of a run or a comparison."""
