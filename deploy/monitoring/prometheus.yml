global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  # List one target for each cluster. The router exports the metrics of all its workers, and
  # /metrics needs no API key.
  - job_name: kvbaton
    static_configs:
      - targets: ["127.0.0.1:8000"]
