"""The tracer: Python code in, a trace and its guard out. docs/tracing.md runs it on a toy layer."""
