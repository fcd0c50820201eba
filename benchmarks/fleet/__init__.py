"""Gateways before unequal, modelled GPUs: whose scheduling gets members their replies soonest."""
