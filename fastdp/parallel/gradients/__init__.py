"""What `.grad` is between backward and step."""
