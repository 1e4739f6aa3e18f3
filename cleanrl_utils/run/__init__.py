"""All that goes on around a training loop."""
