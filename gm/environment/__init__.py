"""This process: its devices, key, libraries, memory and precision flags."""
