"""Figures. Each function takes a canvas and a table, draws, and computes no metric."""
