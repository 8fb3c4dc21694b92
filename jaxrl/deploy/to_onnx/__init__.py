"""Translating a traced JAX function into ONNX. It knows primitives, and nothing of agents or networks."""
