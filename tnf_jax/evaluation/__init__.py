"""Scoring models, and auditing outlines."""
