"""Joins the layers below into what the commands and `lm.*` offer."""
