"""Files to documents and rows. Nothing here knows of a model."""
