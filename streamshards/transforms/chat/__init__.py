"""Conversations, from the layouts that datasets have to a model's tokens and labels."""
