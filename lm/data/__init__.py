"""From files to batches: sources -> documents -> token store -> dataset -> batches."""
