"""What runs when a patched module is called."""
