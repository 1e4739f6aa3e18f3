"""What describes observations, actions and masks."""
