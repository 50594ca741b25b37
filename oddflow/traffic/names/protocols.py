"""Application protocols, in Suricata's words. Stored heads hold their numbers, so only append."""

# fmt: off
APP_PROTOS = (
    None, "dns", "tls", "http", "quic", "mdns", "llmnr", "ssh", "smb", "rdp", "krb5", "ntp", "dhcp",
    "mqtt", "modbus", "ftp", "smtp", "imap", "pop3", "telnet", "snmp", "ldap", "dcerpc", "rfb",
    "sip", "tftp", "dnp3", "enip", "pgsql", "http2", "bittorrent-dht",
)
# fmt: on

UNKNOWN, DNS, TLS, HTTP, QUIC, MDNS, LLMNR = range(7)
SSH, KRB5, NTP, DHCP, MQTT, MODBUS, SNMP, LDAP, PGSQL = map(
    APP_PROTOS.index, ("ssh", "krb5", "ntp", "dhcp", "mqtt", "modbus", "snmp", "ldap", "pgsql")
)
DNS_FORMAT = (DNS, MDNS, LLMNR)
