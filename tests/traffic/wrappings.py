"""One UDP packet under every link type and in every tunnel, written from their specifications."""

from tests.traffic.shorthand import ethernet, ip, udp, vxlan

H = bytes.fromhex
INNER = udp(b"x" * 20, dport=9999)
FRAME = ethernet(INNER)
SNAP = H("aaaa03 000000 0800") + INNER
WIFI = H("0801") + bytes(22) + SNAP
OUTER = {"src": "1.1.1.1", "dest": "2.2.2.2"}

# name: link type, frame
LINKS = {
    "null": (0, H("02000000") + INNER),
    "null, big-endian": (0, H("00000002") + INNER),
    "ethernet with padding": (1, FRAME + bytes(9)),
    "three tags": (1, ethernet(INNER, vlans=(1, 2, 3))),
    "802.3 snap": (1, ethernet(SNAP, kind=len(SNAP))),
    "mpls": (1, ethernet(H("00010040 00020140") + INNER, kind=0x8847)),
    "pseudowire": (1, ethernet(H("00020140 00000000") + FRAME, kind=0x8847)),
    "pppoe": (1, ethernet(H("1100 0001 0032 0021") + INNER, kind=0x8864)),
    "provider bridge": (1, ethernet(H("00000001") + FRAME, kind=0x88E7)),
    "vn-tag": (1, ethernet(H("00000000 0800") + INNER, kind=0x8926)),
    "e-tag": (1, ethernet(H("000000000000 0800") + INNER, kind=0x893F)),
    "cisco metadata": (1, ethernet(H("0101 0001 0005 0800") + INNER, kind=0x8909)),
    "nsh": (1, ethernet(H("0002 0201 00000101") + INNER, kind=0x894F)),
    "ppp": (9, H("ff03 0021") + INNER),
    "ppp, compressed": (9, H("21") + INNER),
    "fddi": (10, H("50") + bytes(12) + SNAP),
    "ppp in hdlc": (50, H("ff03 0021") + INNER),
    "pppoe link": (51, H("1100 0001 0032 0021") + INNER),
    "atm": (100, SNAP),
    "raw": (101, INNER),
    "cisco hdlc": (104, H("0f00 0800") + INNER),
    "wifi": (105, WIFI),
    "wifi, four addresses and qos": (105, H("8803") + bytes(30) + SNAP),
    "wifi, aggregate": (105, H("8801") + bytes(22) + H("8000") + bytes(12) + H("0038") + SNAP),
    "frame relay": (107, H("0401 03cc") + INNER),
    "loop": (108, H("00000002") + INNER),
    "enc": (109, H("02000000") + bytes(8) + INNER),
    "sll": (113, H("0000 0001 0006") + bytes(8) + H("0800") + INNER),
    "pflog": (117, H("3d02") + bytes(62) + INNER),
    "prism": (119, H("44000000 90000000") + bytes(136) + WIFI),
    "radiotap, padded": (127, H("0000 0900 02000000 20 8801") + bytes(26) + SNAP),
    "avs": (163, H("80211001 00000040") + bytes(56) + WIFI),
    "ppi": (192, H("0000 0800 01000000") + FRAME),
    "ipnet": (226, H("0102") + bytes(22) + INNER),
    "nflog": (239, H("02000000 0500 0a00 00000000 3400 0900") + INNER),
    "nflog, big-endian": (239, H("02000000 0005 000a 00000000 0034 0009") + INNER),
    "pktap": (258, H("6c000000 01000000 01000000") + bytes(96) + FRAME),
    "sll2": (276, H("0800 0000 00000001 0001 0006") + bytes(8) + INNER),
}


def over_udp(port, payload):
    return udp(payload, 50000, port, **OUTER)


def gre(header, payload):
    return ip(47, H(header) + payload, **OUTER)


# name: tunnel ID, IP packet
TUNNELS = {
    "ip in ip": (None, ip(4, INNER, **OUTER)),
    "4in6": (None, ip(4, INNER, "::1", "::2")),
    "gre": (None, gre("0000 0800", INNER)),
    "gre, all fields": (5, gre("b000 0800 00000000 00000005 00000009", INNER)),
    "nvgre": (0x500, gre("2000 6558 00000500", FRAME)),
    "pptp": (5, gre("3081 880b 0034 0005 00000001 00000001 ff030021", INNER)),
    "wccp": (None, gre("0000 883e 00000000", INNER)),
    "erspan 1": (None, gre("0000 88be", FRAME)),
    "erspan 2": (5, gre("1000 88be 00000001 1000 0005 00000000", FRAME)),
    "erspan 3": (5, gre("1000 22eb 00000001 2000 0005 00000000 0000 0001" + "00" * 8, FRAME)),
    "etherip": (None, ip(97, H("3000") + FRAME, **OUTER)),
    "mpls in ip": (None, ip(137, H("00020140") + INNER, **OUTER)),
    "vxlan": (5, vxlan(FRAME, 5)),
    "vxlan in vxlan": (5, vxlan(ethernet(vxlan(FRAME, 5)), 6)),
    "vxlan-gpe": (5, over_udp(4790, H("0c000001 00000500") + INNER)),
    "geneve": (5, over_udp(6081, H("0100 6558 00000500 00000000") + FRAME)),
    "gtp-u": (5, over_udp(2152, H("30ff 0030 00000005") + INNER)),
    "gtp-u, extended": (5, over_udp(2152, H("34ff 0038 00000005 00000085 01100100") + INNER)),
    "tzsp": (None, over_udp(37008, H("0100 0001 00 0a01ff 01") + FRAME)),
    "l2tp": (0x10002, udp(H("0002 0001 0002 ff030021") + INNER, 1701, 1701, **OUTER)),
    "teredo": (None, over_udp(3544, ip(4, INNER, "2001::1", "2001::2"))),
    "mpls in udp": (None, over_udp(6635, H("00020140") + INNER)),
    "aruba": (None, gre("0000 8200", WIFI)),
    "aruba, another network": (None, gre("0000 8310", WIFI)),
    "capwap": (None, over_udp(5247, H("00100200 00000000") + FRAME)),
    "capwap, 802.11": (None, over_udp(5247, H("00200320 00000000 04c02a0000000000") + WIFI)),
    "capwap, cisco": (None, over_udp(5247, H("00100300 00000000 0108") + WIFI[2:])),
    "gre in udp": (None, over_udp(4754, H("0000 0800") + INNER)),
}
EVERY_FRAME = {**LINKS, **{name: (101, packet) for name, (_, packet) in TUNNELS.items()}}
# tshark 4.0 does not open these, and takes all 802.11 in CAPWAP for Cisco's.
CLOSED_TO_TSHARK = {"pseudowire", "nflog, big-endian", "ipnet", "capwap, 802.11"}
