"""Statistics, figures and the page. Reads result tables only."""
