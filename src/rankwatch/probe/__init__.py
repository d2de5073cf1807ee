"""The code that runs inside each rank. It reads clocks and stores to the slot, and must never harm the job."""
