"""Hugging Face models as teachers.

A model is loaded, whole or with its layers offloaded to disk. Its feed-forward blocks are read as
`Block`s, checked against its own forward pass, and written back at portable widths.
"""
