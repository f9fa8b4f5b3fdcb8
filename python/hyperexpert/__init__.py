"""Shrinks the feed-forward blocks of language models."""
