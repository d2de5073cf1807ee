# Critical alerts go to the receiver `page`, and warnings to `ticket`.
# Both are empty. docs/guides/alerts.md shows how to fill them in.
receivers:
  - name: page
  - name: ticket

route:
  receiver: ticket
  # Group by run and alert, so that one notification lists all the culprits of a fault.
  group_by: [namespace, run, alertname]
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 24h
  routes:
    - receiver: page
      matchers: [severity="critical"]
      group_wait: 15s # Gives the alert for a cause time to arrive, and to mute the alerts for its effects.
      group_interval: 1m
      repeat_interval: 4h

# The alert for a cause mutes the alerts for its effects in the same run.
# A fault that the job can survive never mutes a hang or a crash. The exception is a GPU fault on the same node.
inhibit_rules:
  - source_matchers: [alertname="RankwatchNodeLost"]
    target_matchers: ['alertname=~"Rankwatch(Hang|RankLost)"']
    equal: [namespace, run]

  # A hang ends in a collective timeout or an abort, and both look like a crash.
  - source_matchers: [alertname="RankwatchHang"]
    target_matchers: [alertname="RankwatchRankLost"]
    equal: [namespace, run]

  - source_matchers: ['alertname=~"Rankwatch(NodeLost|Hang|RankLost)"']
    target_matchers: [alertname="RankwatchHubVanished"]
    equal: [namespace, run]

  - source_matchers: ['alertname=~"Rankwatch(NodeLost|Hang|RankLost|HubVanished)"']
    target_matchers: ['alertname=~"Rankwatch(Straggler|SlowLink|SlowJob|SlightlySlow)"']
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
