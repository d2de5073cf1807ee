"""Work that the probe does off the training thread."""
