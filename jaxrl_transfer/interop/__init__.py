"""Users' logs, and tasks from other packages. Optional packages are imported only in here."""
