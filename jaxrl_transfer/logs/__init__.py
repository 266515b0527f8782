"""Files and DataFrames in, checked and named transitions out."""
