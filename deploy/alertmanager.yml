# Critical alerts go to `page`, and warnings to `ticket`. Both are empty: docs/guides/alerts.md shows how to fill them.
receivers:
  - name: page
  - name: ticket

route:
  receiver: ticket
  # All the culprits of one fault make one notification.
  group_by: [namespace, run, alertname]
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 24h
  routes:
    - receiver: page
      matchers: [severity="critical"]
      group_wait: 15s # Long enough for a cause to arrive and mute its effects.
      group_interval: 1m
      repeat_interval: 4h

# A cause mutes its effects in the same run. Nothing that a job can live with mutes the news that it has stopped,
# except a faulty GPU on the very node.
inhibit_rules:
  - source_matchers: [alertname="RankwatchNodeLost"]
    target_matchers: ['alertname=~"Rankwatch(Hang|RankLost)"']
    equal: [namespace, run]

  # A hang ends in a timeout or an abort.
  - source_matchers: [alertname="RankwatchHang"]
    target_matchers: [alertname="RankwatchRankLost"]
    equal: [namespace, run]

  - source_matchers: ['alertname=~"Rankwatch(NodeLost|Hang|RankLost)"']
    target_matchers: [alertname="RankwatchHubVanished"]
    equal: [namespace, run]

  - source_matchers: ['alertname=~"Rankwatch(NodeLost|Hang|RankLost|HubVanished)"']
    target_matchers: ['alertname=~"Rankwatch(Straggler|SlowJob|SlightlySlow)"']
    equal: [namespace, run]

  - source_matchers: [alertname="RankwatchGpuFault"]
    target_matchers: ['alertname=~"Rankwatch(Hang|RankLost|Straggler|GpuThrottled)"']
    equal: [namespace, run, node]

  - source_matchers: ['alertname=~"Rankwatch(LrMismatch|Nonfinite)"']
    target_matchers: [alertname="RankwatchWeightDivergence"]
    equal: [namespace, run]

  - source_matchers: [alertname="RankwatchRankLost"]
    target_matchers: [alertname="RankwatchMemoryPressure"]
    equal: [namespace, run, node]

  - source_matchers: [alertname="RankwatchMemoryPressure"]
    target_matchers: [alertname="RankwatchMemoryLeak"]
    equal: [namespace, run, node]
