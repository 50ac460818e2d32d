apiVersion: 1
providers:
  - name: kvbaton
    folder: kvbaton
    type: file
    options:
      path: /etc/grafana/dashboards
