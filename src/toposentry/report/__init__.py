"""Presents results to people: in the terminal, as an HTML page, and as tables with plots."""
