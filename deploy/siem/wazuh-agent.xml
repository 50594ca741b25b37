<!-- Append to /var/ossec/etc/ossec.conf on the machine that runs oddflow. -->
<ossec_config>
  <localfile>
    <log_format>json</log_format>
    <location>/var/log/oddflow/eve.json</location>
  </localfile>
</ossec_config>
