import numpy as np
from safetensors.numpy import load_file

from oddflow.models.presets import PRESETS
from oddflow.training.sample import Sample
from oddflow.training.train import Trainer, Watcher
from tests.packets import heads_of
from tests.traffic.shorthand import connection, udp

PASSWORD, TOKEN, COMMUNITY = b"Tr0ub4dor", b"c0rrectH", b"b4tteryS"


def flows(port):
    yield from connection([b"*2\r\n$4\r\nAUTH\r\n$9\r\n%b\r\n" % PASSWORD], sport=port, dport=6379)
    yield from connection([b"GET /%b HTTP/1.1\r\nHost: intranet\r\n\r\n" % TOKEN], sport=port)
    yield udp(b"\x30\x26\2\1\1\4\x08%b\xa0\x19" % COMMUNITY, port, 161)


def test_a_model_folder_holds_no_payload(tmp_path):
    heads = heads_of([packet for port in range(2000, 2050) for packet in flows(port)])
    Trainer(Sample(heads, len(heads)), PRESETS["default"], effort=0.001).train(tmp_path, Watcher())
    stored = [file.read_bytes() for file in tmp_path.iterdir()]
    for file in tmp_path.glob("*.safetensors"):
        arrays = [array for array in load_file(file).values() if array.dtype.kind in "iu"]
        stored += [array.astype(np.uint8).tobytes() for array in arrays]

    def is_held(text):
        return any(form in data for form in (text, text[::-1]) for data in stored)

    assert is_held(b"intranet")  # a host's name is, which shows that the search can find text
    for secret in (PASSWORD, TOKEN, COMMUNITY):
        assert secret in heads.data.tobytes()
        assert not is_held(secret[:5]) and not is_held(secret[-5:])
