"""Cells as people and spreadsheets write them: separators, titles, decimal marks and dates."""
