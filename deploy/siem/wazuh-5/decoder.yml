# For the integration named oddflow. Its parent must be the root decoder of your custom space.
name: decoder/oddflow/0
enabled: true
metadata:
  title: oddflow alerts
  author: oddflow
  description: Maps the alerts in oddflow's eve.json to the Wazuh Common Schema.
parents: [decoder/core-wazuh-message/0]
check:
  - event.original: starts_with("{")
  - event.original: contains("ODDFLOW ")
normalize:
  - map:
      - _eve: parse_json($event.original)
  - check:
      - _eve.alert.signature: starts_with("ODDFLOW ")
    map:
      - event.kind: alert
      - event.dataset: oddflow
      - event.category: array_append(intrusion_detection)
      - event.code: to_string($_eve.alert.signature_id)
      - event.severity: $_eve.alert.severity
      - message: $_eve.alert.signature
      - source.ip: $_eve.src_ip
      - source.port: $_eve.src_port
      - destination.ip: $_eve.dest_ip
      - destination.port: $_eve.dest_port
      - network.community_id: $_eve.community_id
      - network.protocol: $_eve.app_proto
