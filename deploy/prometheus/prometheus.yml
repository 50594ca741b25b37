# For docker-compose.yml. The rules and dashboards expect every role in one job, named oddflow.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: oddflow
    authorization:
      credentials_file: /secrets/token
    static_configs:
      - targets: ["gateway:8000"]
        labels: {role: gateway}
      # Down unless the tap profile runs.
      - targets: ["docker-host:9810"]
        labels: {role: capture}
    dns_sd_configs:
      - names: [workers]
        type: A
        port: 9810
    relabel_configs:
      - source_labels: [__meta_dns_name]
        regex: .+
        target_label: role
        replacement: worker
