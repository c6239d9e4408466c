"""Models in and out: what a MODEL names, and the formats of other programs."""
