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
    # With router.ssl_certfile, add these lines. `ca_file` is the certificate itself if that is
    # self-signed, and can be left out for a public authority. `server_name` is a name in it.
    # scheme: https
    # tls_config: {ca_file: /etc/kvbaton/cert.pem, server_name: localhost}
