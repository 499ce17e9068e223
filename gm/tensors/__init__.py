"""Tensors in any nesting: walking them, fingerprinting them, and drawing them portably."""
