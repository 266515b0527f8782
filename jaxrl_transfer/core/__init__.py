"""What every floor shares: data types, protocols, settings, errors and files."""
