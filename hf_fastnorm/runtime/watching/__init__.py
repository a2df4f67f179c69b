"""Runs code on stand-ins, to make its guard. `watcher.watch` is the way in."""
