"""The layers and the attention that drafts share."""
