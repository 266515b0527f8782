"""Many runs from one file: config, compiled programs, scheduling and the store."""
