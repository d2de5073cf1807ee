# Made from ../rules.yml by `make generated`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: rankwatch
spec:
  groups:
  - name: rankwatch-alerts
    interval: 5s
    rules:
    - record: rankwatch:finding_held
      expr: |
        clamp_max(topk by (namespace, run, kind) (64,
          (2 * (rankwatch_finding_open == 1) and rankwatch:finding_held)
          or rankwatch_finding_open{severity!="info"} == 1
        ), 1)
        or (
          rankwatch:finding_held
          and on (namespace, run) last_over_time(rankwatch_ranks_expected[10m])
          unless on (namespace, run) rankwatch_ranks_expected
        )
    - record: run:rankwatch_running:max
      expr: max by (namespace, run) (rankwatch_job_state{state=~"starting|running"})
    - record: rankwatch:slowness_held
      expr: |
        rankwatch:finding_held{kind=~"straggler|slow_link|imbalance|slowdown|input_bound"}
        and on (namespace, run) last_over_time(run:rankwatch_running:max[8m]) == 1
    - record: rankwatch:slowness_costly
      expr: |
        rankwatch:slowness_held and (1 - 1 / avg_over_time(rankwatch_finding_slowdown_ratio[1m]) >= 0.1)
        or rankwatch:slowness_held and on (namespace, run, kind, node, rank)
          ALERTS{alertname=~"RankwatchStraggler|RankwatchSlowLink|RankwatchSlowJob", alertstate="firing"}
    - alert: RankwatchHang
      expr: rankwatch:finding_held{kind="hang"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: No rank is ending a step. The job's console and `rankwatch stacks` show the line.
    - alert: RankwatchRankLost
      expr: rankwatch:finding_held{kind="rank_lost"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This rank failed first. Errors on the other ranks follow from it.
    - alert: RankwatchNodeLost
      expr: rankwatch:finding_held{kind="node_lost"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This node's agent has stopped reporting. Check that the node is up and can be reached.
    - alert: RankwatchHubVanished
      expr: |
        max without (state) (last_over_time(rankwatch_job_state{state=~"starting|running"}[9m])) == 1
        and on (namespace, run) last_over_time(run:rankwatch_running:max[9m]) == 1
        unless on (namespace, run) rankwatch_job_state
      for: 1m
      labels:
        severity: critical
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: run {{ $labels.run }} vanished before its end, from {{ or $labels.pod $labels.instance }}
        description: The hub on rank 0's node is out of reach. The node failed, or the job was killed or preempted.
    - alert: RankwatchStraggler
      expr: rankwatch:slowness_costly{kind="straggler"}
      for: 2m
      labels:
        severity: critical
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This rank is slower than its peers, and all of them wait for it.
    - alert: RankwatchSlowLink
      expr: rankwatch:slowness_costly{kind="slow_link"}
      for: 2m
      labels:
        severity: critical
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This node's network is slower than the others', and all ranks wait for it.
    - alert: RankwatchSlowJob
      expr: rankwatch:slowness_costly{kind!~"straggler|slow_link"}
      for: 2m
      labels:
        severity: critical
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: The job is losing a tenth of its time or more, and no one rank is at fault.
    - alert: RankwatchSlightlySlow
      expr: |
        rankwatch:slowness_held
        unless on (namespace, run, kind, node, rank)
          ALERTS{alertname=~"RankwatchStraggler|RankwatchSlowLink|RankwatchSlowJob", alertstate="firing"}
      for: 10m
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: The job is steadily losing time, but less than a tenth of it.
    - alert: RankwatchLrMismatch
      expr: rankwatch:finding_held{kind="lr_mismatch"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Replicas use different learning rates, so their weights are drifting apart.
    - alert: RankwatchWeightDivergence
      expr: rankwatch:finding_held{kind="weight_divergence"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Replicas hold different weights. Checkpoints from now on are suspect.
    - alert: RankwatchNonfinite
      expr: rankwatch:finding_held{kind="nonfinite"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: The loss became NaN or infinite, on this rank first.
    - alert: RankwatchNotLearning
      expr: rankwatch:finding_held{kind="not_learning"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Steps go by and the weights don't change, so the job's time is being wasted.
    - alert: RankwatchThroughputMismatch
      expr: rankwatch:finding_held{kind="throughput_mismatch"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This rank steadily handles more or fewer samples than its peers.
    - alert: RankwatchStepMismatch
      expr: rankwatch:finding_held{kind="step_mismatch"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This rank skipped a backward pass or a step that its peers made.
    - alert: RankwatchDuplicateData
      expr: rankwatch:finding_held{kind="duplicate_data"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Ranks or loader workers repeat each other's data, or one batch is used in every step.
    - alert: RankwatchResumeMismatch
      expr: rankwatch:finding_held{kind="resume_mismatch"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This attempt doesn't go on from where its checkpoint left off. Part of the state wasn't restored.
    - alert: RankwatchSetupMismatch
      expr: rankwatch:finding_held{kind="setup_mismatch"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Ranks differ in torch, driver or GPU model.
    - alert: RankwatchMemoryLeak
      expr: rankwatch:finding_held{kind="memory_leak"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Memory is growing steadily towards its limit. The job's console says when it will get there.
    - alert: RankwatchDescriptorLeak
      expr: rankwatch:finding_held{kind="descriptor_leak"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Open files are growing towards their limit. The job's console says which, and when.
    - alert: RankwatchMemoryPressure
      expr: rankwatch:finding_held{kind="memory_pressure"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Memory has almost run out. Save a checkpoint now.
    - alert: RankwatchGpuFault
      expr: rankwatch:finding_held{kind="gpu_fault"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: This GPU has a hardware fault. Save a checkpoint, and drain the node.
    - alert: RankwatchGpuThrottled
      expr: rankwatch:finding_held{kind="gpu_throttled"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Heat or its hardware is holding this GPU's clock down.
    - alert: RankwatchGpuShared
      expr: rankwatch:finding_held{kind="gpu_shared"}
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: Several ranks use one GPU while others sit idle.
    - alert: RankwatchFinding
      expr: |
        rankwatch:finding_held{
          kind!~"hang|rank_lost|node_lost|resume_mismatch|straggler|slow_link|imbalance|slowdown|input_bound",
          kind!~"lr_mismatch|weight_divergence|nonfinite|not_learning|throughput_mismatch|step_mismatch|duplicate_data",
          kind!~"setup_mismatch|memory_leak|descriptor_leak|memory_pressure|gpu_fault|gpu_throttled|gpu_shared"
        }
      annotations:
        runbook_url: '{{ $externalURL }}/user/{{ with $labels.kind }}reference/findings.md#{{ . }} {{- else }}guides/alerts.md#a-hub-that-vanished{{
          end }}'
        summary: '{{ $labels.kind }} in run {{ $labels.run }} {{- if $labels.rank }}: rank {{ $labels.rank }}{{
          end }} {{- if $labels.node }} on {{ $labels.node }}{{ end }} {{- if $labels.gpu }}, GPU {{ $labels.gpu
          }}{{ end }} {{- $finding := printf "{instance=%q,run=%q,kind=%q,node=%q,rank=%q}" $labels.instance $labels.run
          $labels.kind $labels.node $labels.rank }} {{- with print "rankwatch_finding_info" $finding | query }}
          {{- with . | first | label "phase" }}, in {{ . }}{{ end }} {{- with . | first | label "cause" }} ({{ .
          }}){{ end }} {{- end }} {{- with print "1 - 1 / rankwatch_finding_slowdown_ratio" $finding | query }},
          costing {{ . | first | value | humanizePercentage }} of the time{{ end }}'
        description: The job's console and `rankwatch report` have the details.
  - name: rankwatch-runs
    interval: 30s
    rules:
    - record: run:rankwatch_job_samples:rate5m
      expr: max by (namespace, run) (rate(rankwatch_job_samples_total[5m]))
    - record: run:rankwatch_job_tokens:rate5m
      expr: max by (namespace, run) (rate(rankwatch_job_tokens_total[5m]))
    - record: run_use:rankwatch_job_rank_seconds:rate5m
      expr: max by (namespace, run, use) (rate(rankwatch_job_rank_seconds_total[5m]))
