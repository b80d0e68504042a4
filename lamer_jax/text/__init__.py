"""Games as text, on the device: states become tokens and tokens become actions."""
