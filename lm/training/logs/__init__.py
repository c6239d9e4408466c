"""What a run shows of itself: metrics, the progress bar, and dashboards."""
