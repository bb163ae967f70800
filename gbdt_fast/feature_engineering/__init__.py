"""Features learned from the training rows: target encoding, text, interactions and trends."""
