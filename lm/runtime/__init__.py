"""The process and its machines: devices, hosts, signals, the allocator and the progress bar."""
