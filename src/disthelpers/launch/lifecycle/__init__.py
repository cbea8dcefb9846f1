"""The decisions of a launch: events and the time in, actions out. Nothing here does I/O."""
