<!-- /var/ossec/etc/rules/oddflow.xml on a Wazuh 4 manager. Its own rule 86601 takes any EVE alert. -->
<group name="ids,oddflow,">
  <rule id="119000" level="5">
    <if_sid>86601</if_sid>
    <field name="alert.signature_id" type="pcre2">^19000\d\d$</field>
    <field name="alert.signature" type="pcre2">^ODDFLOW</field>
    <description>$(alert.signature): $(src_ip)</description>
  </rule>

  <rule id="119001" level="12">
    <if_sid>119000</if_sid>
    <field name="alert.severity" type="pcre2">^1$</field>
    <description>$(alert.signature): $(src_ip), severe</description>
  </rule>

  <rule id="119002" level="8">
    <if_sid>119000</if_sid>
    <field name="alert.severity" type="pcre2">^2$</field>
    <description>$(alert.signature): $(src_ip)</description>
  </rule>

  <rule id="119003" level="3">
    <if_sid>119000</if_sid>
    <field name="alert.signature_id" type="pcre2">^1900000$</field>
    <description>oddflow's test alert arrived</description>
  </rule>
</group>
