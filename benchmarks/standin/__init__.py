"""A stand-in engine with vLLM's framing, cheap enough never to be the bottleneck."""
