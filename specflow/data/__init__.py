"""Reads chats from files and the hub, checks them, and splits them."""
