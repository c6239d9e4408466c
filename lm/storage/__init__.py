"""Models on disk: run folders, their checkpoints, and folders in Hugging Face format."""
