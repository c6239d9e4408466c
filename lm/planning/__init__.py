"""What a run will take: its layout on the devices, its memory, its time and its disk."""
