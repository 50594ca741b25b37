"""Why a packet is in no flow. Kernels use the numbers, and summaries the names."""

REASONS: dict[int, str] = {}


def _reason(name: str) -> int:
    code = len(REASONS) + 1  # 0 means that the packet is used
    REASONS[code] = name
    return code


NOT_IP = _reason("not_ip")
ENCRYPTED_LINK = _reason("encrypted_link")
UNKNOWN_LINK_TYPE = _reason("unknown_link_type")
TRUNCATED = _reason("truncated")
BAD_RECORD = _reason("bad_record")
BAD_FRAME = _reason("bad_frame")
BAD_IP_HEADER = _reason("bad_ip_header")
BAD_TRANSPORT_HEADER = _reason("bad_transport_header")
TOO_DEEP = _reason("too_deep")
TUNNEL_FRAGMENT = _reason("tunnel_fragment")
LONE_FRAGMENT = _reason("lone_fragment")
DUPLICATE = _reason("duplicate")
OWN_TRAFFIC = _reason("own_traffic")
