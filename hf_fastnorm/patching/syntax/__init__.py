"""Finds the regions inside a `forward`, in its syntax tree, and rebuilds it so that it calls them."""
