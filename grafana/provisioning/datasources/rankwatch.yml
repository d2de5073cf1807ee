apiVersion: 1
datasources:
  - name: Prometheus for rankwatch
    uid: rankwatch-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 5s # The scrape interval.
