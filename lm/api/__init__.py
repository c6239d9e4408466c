"""The public functions and types, as docs/api.md lists them. The layers below do the work."""
