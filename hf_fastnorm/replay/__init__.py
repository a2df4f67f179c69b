"""Plays a module's calls from a trace, without their Python. docs/replay.md says what that means for a user."""
