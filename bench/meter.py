"""Runs a command, and prints its output, times and peak memory as JSON.

It is a small process of its own because a child's peak starts at the size of its parent.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    output = b""
    last_output = 0.0
    started = time.perf_counter()
    process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, bufsize=0)
    while process.stdout and (piece := process.stdout.read(1 << 16)):
        output += piece
        last_output = time.perf_counter() - started
    status = process.wait()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    record = {
        "text": output.decode(errors="replace"),
        "seconds": time.perf_counter() - started,
        "seconds_to_last_output": last_output,
        "peak_bytes": peak * (1 if sys.platform == "darwin" else 1024),  # Linux counts KiB.
    }
    print(json.dumps(record))
    sys.exit(status)
