"""`hf-fastnorm bench`. Not a public interface, except for the JSON that it writes (docs/performance.md)."""
