global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each cluster: its router speaks for all of its workers, and needs no API key.
  - job_name: kvbaton
    static_configs:
      - targets: ["127.0.0.1:8000"]
