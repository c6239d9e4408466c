"""Finding text that is on both sides of a split, and parting the two sides."""
