"""Reads chats, splits them, and turns them into tokens and loss masks."""
