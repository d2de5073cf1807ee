# prometheus --config.file=deploy/prometheus.yml --web.user-assets=docs
# The second flag makes Prometheus serve the manual, which the alerts link to.
rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: rankwatch
    scrape_interval: 5s
    # Jobs on this machine. Each takes the first free port from 29590.
    static_configs:
      - targets: ["127.0.0.1:29590", "127.0.0.1:29591", "127.0.0.1:29592", "127.0.0.1:29593"]
    # Jobs on any machine that set RANKWATCH_DISCOVERY_DIR to this folder.
    file_sd_configs:
      - files: [targets/*.json]
        refresh_interval: 10s # Polls, because a network file system sends no event for a new file.
