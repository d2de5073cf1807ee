# GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up -d
# The services use the host's network, so that they can reach a job on 127.0.0.1. They listen only on 127.0.0.1.
name: rankwatch

x-service: &service
  network_mode: host
  restart: unless-stopped

services:
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/rankwatch/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
      - --web.external-url=http://localhost:9090
      - --web.user-assets=/usr/share/rankwatch
    volumes:
      - .:/etc/rankwatch:ro
      - ../docs:/usr/share/rankwatch:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/rankwatch/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes:
      - .:/etc/rankwatch:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin user of Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rankwatch/fleet.json
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/rankwatch:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  alertmanager:
  grafana:
