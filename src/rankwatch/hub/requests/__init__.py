"""The hub's requests to agents: dump stacks, profile, print on the console, and abort a hung job."""
