"""Ways to show a job: the console, the metrics, the status object and the report."""
