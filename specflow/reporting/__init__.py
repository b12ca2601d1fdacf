"""What the user sees: the terminal, the HTML report, a sweep's ranking and the loggers."""
