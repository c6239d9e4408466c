"""What is decided before the first step: the plan, resuming, and starting from a model."""
