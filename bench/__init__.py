"""Speed and memory measurements. Each module is a command: `python -m bench.NAME`."""
