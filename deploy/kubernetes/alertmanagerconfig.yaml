# Made from ../alertmanager.yml by `make generated`.
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: rankwatch
spec:
  receivers:
  - name: page
  - name: ticket
  route:
    receiver: ticket
    groupBy:
    - namespace
    - run
    - alertname
    groupWait: 1m
    groupInterval: 5m
    repeatInterval: 24h
    routes:
    - receiver: page
      matchers:
      - name: severity
        matchType: '='
        value: critical
      groupWait: 15s
      groupInterval: 1m
      repeatInterval: 4h
    matchers:
    - name: alertname
      matchType: =~
      value: Rankwatch.+
  inhibitRules:
  - sourceMatch:
    - name: alertname
      matchType: '='
      value: RankwatchNodeLost
    targetMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(Hang|RankLost)
    equal:
    - namespace
    - run
  - sourceMatch:
    - name: alertname
      matchType: '='
      value: RankwatchHang
    targetMatch:
    - name: alertname
      matchType: '='
      value: RankwatchRankLost
    equal:
    - namespace
    - run
  - sourceMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(NodeLost|Hang|RankLost)
    targetMatch:
    - name: alertname
      matchType: '='
      value: RankwatchHubVanished
    equal:
    - namespace
    - run
  - sourceMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(NodeLost|Hang|RankLost|HubVanished)
    targetMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(Straggler|SlowLink|SlowJob|SlightlySlow)
    equal:
    - namespace
    - run
  - sourceMatch:
    - name: alertname
      matchType: '='
      value: RankwatchGpuFault
    targetMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(Hang|RankLost|Straggler|GpuThrottled)
    equal:
    - namespace
    - run
    - node
  - sourceMatch:
    - name: alertname
      matchType: =~
      value: Rankwatch(LrMismatch|Nonfinite)
    targetMatch:
    - name: alertname
      matchType: '='
      value: RankwatchWeightDivergence
    equal:
    - namespace
    - run
  - sourceMatch:
    - name: alertname
      matchType: '='
      value: RankwatchRankLost
    targetMatch:
    - name: alertname
      matchType: '='
      value: RankwatchMemoryPressure
    equal:
    - namespace
    - run
    - node
  - sourceMatch:
    - name: alertname
      matchType: '='
      value: RankwatchMemoryPressure
    targetMatch:
    - name: alertname
      matchType: '='
      value: RankwatchMemoryLeak
    equal:
    - namespace
    - run
    - node
