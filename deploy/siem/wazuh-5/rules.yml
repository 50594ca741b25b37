# Four rules for the integration named oddflow. Create each by itself.
status: stable
level: high
logsource: {product: oddflow}
metadata:
  title: "{{ message }}: {{ source.ip }}"
  author: oddflow
detection:
  selection: {event.dataset: oddflow, event.severity: 1}
  test: {event.code: "1900000"}
  condition: selection and not test
---
status: stable
level: medium
logsource: {product: oddflow}
metadata:
  title: "{{ message }}: {{ source.ip }}"
  author: oddflow
detection:
  selection: {event.dataset: oddflow, event.severity: 2}
  test: {event.code: "1900000"}
  condition: selection and not test
---
status: stable
level: low
logsource: {product: oddflow}
metadata:
  title: "{{ message }}: {{ source.ip }}"
  author: oddflow
detection:
  selection: {event.dataset: oddflow, event.severity: 3}
  test: {event.code: "1900000"}
  condition: selection and not test
---
status: stable
level: informational
logsource: {product: oddflow}
metadata:
  title: "oddflow's test alert arrived"
  author: oddflow
detection:
  selection: {event.dataset: oddflow, event.code: "1900000"}
  condition: selection
