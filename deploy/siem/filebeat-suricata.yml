# /etc/filebeat/modules.d/oddflow.yml. The alerts are Suricata's, so its module maps them to ECS.
- module: suricata
  eve:
    enabled: true
    var.paths: [/var/log/oddflow/eve.json]
    var.tags: [oddflow]
