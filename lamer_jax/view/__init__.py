"""Trials and curves for people: text, HTML and GIFs. It reads no files and runs no model."""
