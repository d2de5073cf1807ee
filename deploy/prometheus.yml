# Scrapes a job on this machine: prometheus --config.file=deploy/prometheus.yml
# For a job elsewhere, start it with RANKWATCH_LISTEN=0.0.0.0:29590 and put rank 0's node below.
scrape_configs:
  - job_name: rankwatch
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:29590"]
