"""What every other package may use: errors, settings, files, the hub, hardware and processes."""
