"""The measurements; each drives load and returns figures."""
