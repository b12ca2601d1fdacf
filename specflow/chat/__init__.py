"""Turns chats into tokens and loss masks through the target's chat template, and replies back."""
