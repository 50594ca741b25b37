"""The flow models' scores add up for each host and pair."""

import numpy as np

from oddflow.hunting import HuntOptions, hunt
from oddflow.models.results import Reason, Results
from tests.behaviour.flows import EPOCH, flows
from tests.behaviour.site import FILES, OUTSIDE, WS, known
from tests.packets import START, connection, heads_of, ip, tcp

HOST = WS[4]


def scored(packets, score, cutoff=3, field=None):
    heads = heads_of(packets)
    scores = np.full(len(heads), score, np.float32)
    each = np.stack([scores / 2, scores / 2, scores], axis=1)
    reasons = {
        row: [Reason(packet=1, field=field, text="odd")] for row in range(len(heads)) if field
    }
    return Results(heads.flows, scores, each, (scores > cutoff).astype(np.int8), reasons)


def calls(count, server, port=443):
    return [
        p for n in range(count) for p in connection(40000 + n, port, client=HOST, server=server)
    ]


def found(*results):
    return hunt(results, known(), HuntOptions()).incidents


def test_one_very_odd_flow_is_weak_and_many_mildly_odd_ones_are_strong():
    [one] = found(scored(calls(1, OUTSIDE), 90))
    [many] = found(scored(calls(100, OUTSIDE), 2))
    assert not one.alerted and many.alerted
    assert many.detectors == ["neighbours"] and many.flows == 100
    assert not found(scored(calls(100, OUTSIDE), 0.5))


def test_odd_flows_to_a_usual_peer_are_an_updated_client():
    [incident] = found(scored(calls(100, FILES, 445), 9))
    assert "an updated client" in incident.summary and not incident.alerted


def test_an_updated_client_or_a_new_name_explains_odd_flows_to_a_new_peer():
    def rank(field, *before):
        incidents = found(*before, scored(calls(4, OUTSIDE), 9, field=field))
        return max(each.score for i in incidents for each in i.evidence if each.peer == OUTSIDE)

    updated = scored(calls(1, FILES, 445), 9, field="tls_ciphers")
    assert rank("tls_ciphers", updated) == rank("name_domain") == 2
    assert rank("ttl", updated) == rank("tls_ciphers") > 4


def test_the_false_alarm_rate_counts():
    packets = calls(30, OUTSIDE)
    records = flows([START - EPOCH], HOST, OUTSIDE, 443)
    [strict], [loose] = (found(scored(packets, 1.7, cutoff), records) for cutoff in (3, 1))
    assert loose.alerted and not strict.alerted


def test_odd_probes_of_many_ports_are_told_once():
    probes = [ip(HOST, FILES, tcp(40000, port, "S")) for port in range(1000, 1040)]
    [incident] = found(scored(probes, 9))
    assert incident.flows == 40 and len(incident.reasons) <= 2 and len(incident.examples) == 8
