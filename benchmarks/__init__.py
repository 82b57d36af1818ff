"""aiosluice beside other limiters. Run `python -m benchmarks --help` from the repository's root."""
