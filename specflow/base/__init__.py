"""Every other package may use these: errors, settings, files, the hub, hardware and processes."""
