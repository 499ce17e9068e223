"""What a pass leaves at each site: the recorder, the traces of calls and of steps, and which site is which."""
